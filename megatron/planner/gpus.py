"""What is known of each GPU, and of the machines that it usually comes in."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """Bandwidths are in GB/s. The peak and the memory's are nominal, and a link's is what NCCL usually reaches."""

    memory: float  # the GiB that the driver offers, with error correction as the card comes
    tflops: float  # dense bf16, summed in fp32
    memory_bandwidth: float
    attention_share: float  # of the peak, that causal attention reaches; measured only on the H100
    intra_node_bandwidth: float
    inter_node_bandwidth: float
    per_node: int = 8  # that the fast link joins


PCIE_3, PCIE_4, PCIE_5 = 10, 20, 45
GPUS = {
    "GB300": Gpu(277.5, 2500, 8000, 0.33, 720, 90, 72),
    "GB200": Gpu(185, 2500, 8000, 0.33, 720, 45, 72),
    "B300": Gpu(268.5, 2250, 8000, 0.33, 720, 90),
    "B200": Gpu(179, 2250, 8000, 0.33, 720, 45),
    "GH200": Gpu(95.5, 989, 4000, 0.33, 360, 22, 1),
    "H200": Gpu(140.4, 989, 4800, 0.33, 360, 45),
    "H200 NVL": Gpu(140.4, 835, 4800, 0.33, PCIE_5, 22),
    "H100": Gpu(79.6, 989, 3350, 0.33, 360, 45),
    "H100 NVL": Gpu(93.5, 835, 3900, 0.33, PCIE_5, 22),
    "H100 PCIe": Gpu(79.6, 756, 2000, 0.33, PCIE_5, 22),
    "H800": Gpu(79.6, 989, 3350, 0.33, 160, 45),
    "H800 NVL": Gpu(93.5, 835, 3900, 0.33, PCIE_5, 22),
    "H800 PCIe": Gpu(79.6, 756, 2000, 0.33, PCIE_5, 22),
    "H20": Gpu(95.5, 148, 4000, 0.7, 360, 22),
    "A100": Gpu(80, 312, 2039, 0.5, 240, 22),
    "A100 PCIe": Gpu(80, 312, 1935, 0.5, PCIE_4, 3),
    "A100 40GB": Gpu(40, 312, 1555, 0.5, 240, 22),
    "A100 PCIe 40GB": Gpu(40, 312, 1555, 0.5, PCIE_4, 3),
    "A800": Gpu(80, 312, 2039, 0.5, 160, 22),
    "A800 PCIe": Gpu(80, 312, 1935, 0.5, PCIE_4, 3),
    "L40S": Gpu(45, 362, 864, 0.4, PCIE_4, 3),
    "L40": Gpu(45, 181, 864, 0.6, PCIE_4, 3),
    "L20": Gpu(45, 119, 864, 0.7, PCIE_4, 3),
    "L4": Gpu(22.5, 121, 300, 0.4, PCIE_4, 3),
    "A40": Gpu(45, 150, 696, 0.6, PCIE_4, 3),
    "A10": Gpu(22.5, 125, 600, 0.5, PCIE_4, 3),
    "RTX PRO 6000": Gpu(95.5, 504, 1792, 0.5, PCIE_5, 3),
    "RTX PRO 6000 Max-Q": Gpu(95.5, 439, 1792, 0.5, PCIE_5, 3),
    "RTX 6000 Ada": Gpu(48, 364, 960, 0.4, PCIE_4, 3),
    "RTX A6000": Gpu(48, 155, 768, 0.6, PCIE_4, 3),
    "RTX A5000": Gpu(24, 111, 768, 0.6, PCIE_4, 3),
    # GeForce cards cannot reach each other's memory, so their collectives pass through the host's.
    "RTX 5090": Gpu(31.8, 210, 1792, 0.7, PCIE_4, 1),
    "RTX 5080": Gpu(15.9, 113, 960, 0.7, PCIE_4, 1),
    "RTX 4090": Gpu(24, 165, 1008, 0.7, PCIE_3, 1),
    "RTX 4080": Gpu(16, 97, 717, 0.7, PCIE_3, 1),
    "RTX 3090": Gpu(24, 71, 936, 0.7, PCIE_3, 1),
    "RTX 3080": Gpu(10, 60, 760, 0.7, PCIE_3, 1),
}
# The GB/s of copies to and from the host, each way, while both run. A GPU that is not named here has PCIe 4.
HOST_BANDWIDTH = {
    **dict.fromkeys(("GB300", "GB200", "GH200"), 150),
    **dict.fromkeys((name for name in GPUS if name.startswith(("B", "H", "RTX PRO", "RTX 5"))), PCIE_5),
}
# Words that make another GPU, or only a part of one, of a known name.
VARIANTS = {"MIG", "TI", "SUPER", "D", "LAPTOP"}


def gpu_named(name: str) -> str | None:
    """The key in `GPUS` of a device's name, or of a user's spelling. Whole words count: an A1000 is no A100."""
    words = _words(name)
    virtual = re.search(r"-\d+[ABCQ]\b", name.upper())  # a vGPU's profile, as in A40-8Q
    known = [] if virtual or words & VARIANTS else [key for key in GPUS if _words(key) <= words]
    return max(known, key=len, default=None)


def peak_tflops(device_name: str) -> float | None:
    return GPUS[key].tflops if (key := gpu_named(device_name)) else None


def memory_gib(device_name: str) -> float | None:
    return GPUS[key].memory if (key := gpu_named(device_name)) else None


def _words(name: str) -> set[str]:
    return set(re.findall("[A-Z0-9]+", name.upper().replace("RTX", " ")))
