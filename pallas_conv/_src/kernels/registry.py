"""Every kernel. The planner, the survey and the tests all read this list."""

from pallas_conv._src.kernels.kernel import AnyKernel
from pallas_conv._src.util.warnings import warn


def _kernels() -> tuple[AnyKernel, ...]:
    """Of two plans with the same estimate, the planner takes that of the earlier kernel."""
    from pallas_conv._src.kernels import implicit_gemm, winograd
    from pallas_conv._src.kernels.direct import sm80 as direct_sm80
    from pallas_conv._src.kernels.direct import sm90 as direct_sm90
    from pallas_conv._src.kernels.direct.filters import tiles as filters

    return (
        implicit_gemm.FPROP_SM90,
        implicit_gemm.WGRAD_SM90,
        implicit_gemm.CHANNELS_FIRST_SM90,
        implicit_gemm.WGRAD_ADJOINT_SM90,
        direct_sm90.FPROP,
        direct_sm90.WGRAD,
        winograd.FPROP_SM90,
        implicit_gemm.FPROP_SM80,
        implicit_gemm.WGRAD_SM80,
        direct_sm80.FPROP,
        direct_sm80.WGRAD,
        filters.FPROP,
        filters.WGRAD,
    )


KERNELS: tuple[AnyKernel, ...] = ()
why_off: str | None = None


def turn_off(error: Exception) -> None:
    """The kernels reach into JAX, whose next release may move something."""
    global why_off
    if why_off is None:
        why_off = f"the kernels are off, because they do not work with this JAX: {error}"
        warn(f"{why_off}. Every convolution runs on XLA. Upgrade pallas_conv, or use an older JAX")


try:
    KERNELS = _kernels()
except (ImportError, AttributeError) as error:
    turn_off(error)
