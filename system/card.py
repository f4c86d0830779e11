"""What a CUDA card can do, and whether this torch can drive it."""

from contextlib import suppress

import torch
from torch.nn import attention

from system.errors import UserError

# Nominal dense 16-bit FLOP/s, by a part of the card's name. The first match wins.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100-": 312e12,
    "A100 ": 312e12,
}
NEWER_FLASH = {9: ("FA3", "FA4"), 10: ("FA4",)}  # by the card's generation, the fastest first


def peak_flops() -> float | None:
    card = torch.cuda.get_device_name()
    return next((flops for name, flops in PEAK_FLOPS.items() if name in card), None)


def require_usable(device: torch.device) -> None:
    """torch counts every card, including those that its driver or its kernels do not fit."""
    way_out = (
        "install the CUDA 12.6 build (pip install --force-reinstall torch --index-url "
        "https://download.pytorch.org/whl/cu126), or use --device=cpu"
    )
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        cause = str(error).partition(". ")[0]
        raise UserError(
            f"torch {torch.__version__} cannot start CUDA ({cause}); update the driver, {way_out}"
        ) from None
    built = [int(arch[3:].rstrip("af")) for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
    if built and 10 * major + minor < min(built):
        raise UserError(
            f"this card is sm_{major}{minor}, and torch {torch.__version__} has kernels for "
            f"sm_{min(built)} and newer; {way_out}"
        )


def use_newest_flash() -> str:
    """Has torch run FlashAttention-3 or 4, if one is installed and fits the card."""
    for name in NEWER_FLASH.get(torch.cuda.get_device_capability()[0], ()):
        if name == "FA4" and torch.__version__ < "2.13":
            continue  # its backward pass there refuses the window that varlen always gives
        with suppress(ImportError, RuntimeError):  # not installed, or built for another torch
            attention.activate_flash_attention_impl(name)
            return name
    return "FA2"
