"""The package's folders are its layers, and each imports only those below it."""

import ast
import pathlib

import pytest

SOURCE = pathlib.Path(__file__).parents[1] / "pallas_conv" / "_src"
LAYERS = (  # from the bottom
    *("util", "jax_compat", "spec", "blocks", "blocks.sm80", "blocks.sm90", "measure"),
    *("standalone", "kernels", "planner", "compile", "primitive", "api", "accelerate", "tools"),
)


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def modules():
    for path in sorted(SOURCE.glob("*/**/*.py")):
        yield ".".join(path.relative_to(SOURCE).with_suffix("").parts), path


def test_every_module_is_in_a_layer():
    assert [path.name for path in SOURCE.glob("*.py")] == ["__init__.py"]
    assert {layer_of(module) for module, _ in modules()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_only_what_is_below(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    upwards = [
        (module, name)
        for module, path in modules()
        if layer_of(module) == layer
        for name in imports(path)
        if name.startswith("pallas_conv")
        and layer_of(name.removeprefix("pallas_conv._src.")) not in allowed
    ]
    assert upwards == []


def test_one_module_imports_jaxs_private_names():
    private = ("jax._src", "jaxlib.xla_client")
    assert [m for m, path in modules() for name in imports(path) if name.startswith(private)] == []


def test_the_tests_folders_are_layers_or_other_subjects():
    folders = {path.parent.name for path in pathlib.Path(__file__).parent.glob("*/test_*.py")}
    assert folders - set(LAYERS) == {"benchmarks", "examples", "manual", "programs"}
