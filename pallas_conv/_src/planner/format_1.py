"""Migrates the entries of a tuning file from format 1.

There a choice had an algorithm and a `config`, whose fields showed the kernel and included its
stage counts. It did not say who makes the stats, so the cost model still decides that.
"""

from typing import Any

_RENAMED = {
    "depth": "tile_k",
    "stores": "epilogue_subtiles",
    "splits": "split_k",
    "stacked": "stacked_rows",
    "turns": "tiles_per_cta",
}
_DERIVED = ("slots", "pixel_slots")
_HALOS = ("none", "rows", "rows_and_columns")


def migrate(entry: Any) -> Any:
    """Returns an entry in format 2. A damaged one stays as it is, and so does an unknown field."""
    try:
        epilogue = {"stats" if k == "totals" else k: v for k, v in entry["epilogue"].items()}
        return entry | {"epilogue": epilogue, "choices": list(map(_choice, entry["choices"]))}
    except (AttributeError, LookupError, TypeError, ValueError):
        return entry


def _choice(choice: dict[str, Any]) -> dict[str, Any]:
    rest = {**choice}
    algorithm, config = rest.pop("algorithm"), {**rest.pop("config")}
    if algorithm == "xla":
        return {"kernel": "xla"} | rest
    fields = {_RENAMED.get(k, k): value for k, value in config.items() if k not in _DERIVED}
    variant, decisions = _variant_and_decisions(algorithm, fields)
    return {"kernel": f"{algorithm}.{variant}.sm90", "revision": 1, "decisions": decisions} | rest


def _variant_and_decisions(algorithm: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Tells the kernel from a config's fields. A field that the config lacked had its default."""
    if algorithm == "winograd":
        fields.pop("weight_slots", None)
        fields["prefetch_inputs"] = fields.pop("input_slots", 1) > 1
        fields["spare_operand"] = fields.pop("operand_slots", 2) > 3
        return "fprop", {"epilogue_subtiles": 1} | fields
    if algorithm == "direct" and "split_k" in fields:
        fields.pop("tiles_per_cta", None)
        return "wgrad", fields
    if algorithm == "direct":
        return "fprop", {"tiles_per_cta": 0} | fields
    if not fields:
        return "channels_first", fields
    if "feature_blocks" in fields:
        variant = "wgrad_adjoint" if fields.pop("adjoint", False) else "wgrad"
        return variant, {"split_k": 1, "stacked_rows": 1} | fields

    weights = "streamed" if fields.pop("weight_slots", 2) else "resident"
    if fields.pop("own_weights", False):
        weights = "stationary"
    return "fprop", {"epilogue_subtiles": 1} | fields | {
        "halo": _HALOS[fields["halo"]],
        "weights": weights,
    }
