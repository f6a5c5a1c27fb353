"""The published figures of some accelerators. ``docs/devices.rst`` says where they come from."""

import re
from typing import NamedTuple

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4")
NARROW = ("fp8", "int8", "fp4")


class Host(NamedTuple):
    """The usual server for a device. Rates are GB/s that one device can send."""

    link: float  # to the others that the link joins
    network: float  # to other hosts
    size: int = 8


class Datasheet(NamedTuple):
    """Dense TFLOP/s by precision, or None where the device has no such rate or none is known."""

    fp32: float | None
    tf32: float | None
    fp16: float | None
    bf16: float | None
    fp8: float | None
    int8: float | None
    fp4: float | None
    bandwidth: int  # GB/s
    memory: int  # MiB, as the driver reports it
    host: Host
    aliases: tuple[str, ...] = ()  # among them, what the driver calls it

    def rates(self) -> dict[str, float]:
        """FLOPs a second by precision."""
        return {key: rate * 1e12 for key in PRECISIONS if (rate := getattr(self, key))}


def fuses_shared_keys(torch_version: str) -> bool:
    """Whether the one fused attention that every GPU and type can use takes shared keys."""
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2])) >= (2, 14)


def distinct_name(driver_name: str, memory: int) -> str:
    """The driver's name for a device, with its size where parts of several sizes share the name."""
    if driver_name != "NVIDIA H100":
        return driver_name
    gib = memory / 2**30  # a little under the nominal size, as the driver keeps some
    size = next((size for size in (64, 80, 94) if abs(gib / size - 1) < 0.03), round(gib))
    return f"{driver_name} {size}GB"


# A PCIe card has 16 lanes, and shares one 100 Gb/s adapter with the 7 others of its host.
_PCIE_3, _PCIE_4, _PCIE_5 = (Host(link, 12.5 / 8) for link in (16, 32, 64))
_DGX_1, _DGX_A100, _DGX_H100 = Host(150, 6.25), Host(300, 25), Host(450, 50)
_DGX_B200, _DGX_B300, _NVL_72 = Host(900, 50), Host(900, 100), Host(900, 50, 72)
_GH200, _MI300, _MI350 = Host(450, 25, 4), Host(448, 50), Host(537.6, 50)
_HGX_4_H100, _HGX_H800, _HGX_H20 = Host(450, 25, 4), Host(200, 50), Host(450, 25)
_GB300_NVL_72 = Host(900, 100, 72)

X = None  # no such rate, or none that is known
_V100, _V100_PCIE = (15.7, X, 125, X, X, X, X), (14, X, 112, X, X, X, X)
_A100 = 19.5, 156, 312, 312, X, 624, X
_H100 = 66.9, 494.7, 989.4, 989.4, 1979, 1979, X
_H100_PCIE = 51.2, 378, 756, 756, 1513, 1513, X
_H200 = 67, 494.5, 989, 989, 1979, 1979, X

# fmt: off
DEVICES = {
    "A100 80GB SXM": Datasheet(*_A100, 2039, 81920, _DGX_A100,
                               ("A100", "A100 80GB", "A100-SXM4-80GB")),
    "A100 40GB SXM": Datasheet(*_A100, 1555, 40960, _DGX_A100, ("A100 40GB", "A100-SXM4-40GB")),
    "A100 80GB PCIe": Datasheet(*_A100, 1935, 81920, _PCIE_4, ("A100-PCIE-80GB",)),
    "A100 40GB PCIe": Datasheet(*_A100, 1555, 40960, _PCIE_4, ("A100-PCIE-40GB",)),
    "H100 SXM": Datasheet(*_H100, 3350, 81559, _DGX_H100, ("H100", "H100 80GB", "H100 80GB HBM3")),
    "H100 94GB SXM": Datasheet(*_H100, 2396, 95830, _HGX_4_H100, ("H100 94GB",)),
    "H100 64GB SXM": Datasheet(*_H100, 1631, 65247, _HGX_4_H100, ("H100 64GB",)),
    "H100 PCIe": Datasheet(*_H100_PCIE, 2000, 81559, _PCIE_5),
    "H100 NVL": Datasheet(X, X, 835, 835, X, X, X, 3900, 95830, _PCIE_5),
    "H800 SXM": Datasheet(*_H100, 3350, 81559, _HGX_H800, ("H800",)),
    "H800 PCIe": Datasheet(*_H100_PCIE, 2000, 81559, _PCIE_5),
    "H20": Datasheet(39.5, 74, 148, 148, 296, 296, X, 4000, 97871, _HGX_H20),
    "H200 SXM": Datasheet(*_H200, 4800, 143771, _DGX_H100, ("H200",)),
    "H200 NVL": Datasheet(60, 420, 840, 840, 1650, 1650, X, 4800, 143771, _PCIE_5),
    "GH200 96GB": Datasheet(*_H200, 4000, 97871, _GH200, ("GH200", "GH200 480GB", "GH200 120GB")),
    "GH200 144GB": Datasheet(*_H200, 4800, 146831, _GH200, ("GH200 141GB", "GH200 144G HBM3e")),
    "B200": Datasheet(80, 1125, 2250, 2250, 4500, 4500, 9000, 8000, 183359, _DGX_B200),
    "GB200": Datasheet(80, 1250, 2500, 2500, 5000, 5000, 10000, 8000, 189471, _NVL_72),
    "B300": Datasheet(80, 1125, 2250, 2250, 4500, X, X, 8000, 275040, _DGX_B300,
                      ("B300 SXM6 AC", "B300 SXM6 PC")),
    "GB300": Datasheet(80, 1250, 2500, 2500, 5000, 165, 15000, 8000, 284208, _GB300_NVL_72),
    "A10": Datasheet(31.2, 62.5, 125, 125, X, 250, X, 600, 23028, _PCIE_4),
    "A10G": Datasheet(35, 35, 70, 70, X, X, X, 600, 23028, _PCIE_4),
    "A40": Datasheet(37.4, 74.8, 149.7, 149.7, X, 299.3, X, 696, 46068, _PCIE_4),
    "L4": Datasheet(30.3, 60, 121, 121, 242.5, 242.5, X, 300, 23034, _PCIE_4),
    "L40": Datasheet(90.5, 90.5, 181, 181, 362, 362, X, 864, 46068, _PCIE_4),
    "L40S": Datasheet(91.6, 183, 362, 362, 733, 733, X, 864, 46068, _PCIE_4),
    "T4": Datasheet(8.1, X, 65, X, X, 130, X, 320, 15360, _PCIE_3),
    "V100 SXM": Datasheet(*_V100, 900, 32768, _DGX_1, ("V100", "V100 32GB", "V100-SXM2-32GB")),
    "V100 16GB SXM": Datasheet(*_V100, 900, 16384, _DGX_1, ("V100 16GB", "V100-SXM2-16GB")),
    "V100 32GB PCIe": Datasheet(*_V100_PCIE, 900, 32768, _PCIE_3, ("V100 PCIe", "V100-PCIE-32GB")),
    "V100 16GB PCIe": Datasheet(*_V100_PCIE, 900, 16384, _PCIE_3, ("V100-PCIE-16GB",)),
    "RTX 3090": Datasheet(35.6, 35.6, 71, 71, X, 284, X, 936, 24576, _PCIE_4),
    "RTX 4090": Datasheet(82.6, 82.6, 165.2, 165.2, 330.3, 660.6, X, 1008, 24564, _PCIE_4),
    "RTX 5090": Datasheet(105, 105, 210, 210, 419, 838, 1676, 1792, 32607, _PCIE_5),
    "RTX 6000 Ada": Datasheet(91.1, 182, 364, 364, 728, 728, X, 960, 49140, _PCIE_4),
    "RTX PRO 6000": Datasheet(
        126, 251.9, 503.8, 503.8, 1007.6, 1007.6, 2015.2, 1792, 97887, _PCIE_5,
        ("RTX PRO 6000 Workstation", "RTX PRO 6000 Blackwell",
         "RTX PRO 6000 Blackwell Workstation Edition")),
    "RTX PRO 6000 Max-Q": Datasheet(
        109.7, 219.5, 438.9, 438.9, 877.9, 877.9, 1755.7, 1792, 97887, _PCIE_5,
        ("RTX PRO 6000 Blackwell Max-Q Workstation Edition",)),
    "RTX PRO 6000 Server": Datasheet(
        120, 233.9, 467.8, 467.8, 935.6, 935.6, 1871.2, 1597, 97887, _PCIE_5,
        ("RTX PRO 6000 Blackwell Server Edition",)),
    "MI300X": Datasheet(163.4, 653.7, 1307.4, 1307.4, 2614.9, 2614.9, X, 5300, 196608, _MI300,
                        ("MI300X VF", "MI300X OAM")),
    "MI325X": Datasheet(163.4, 653.7, 1300, 1300, 2610, 2610, X, 6000, 262144, _MI300,
                        ("MI325X VF", "MI325X OAM")),
    "MI350X": Datasheet(144.2, X, 2309.6, 2309.6, 4614, 4614, 9228, 8000, 294912, _MI350,
                        ("MI350X VF", "MI350X OAM")),
    "MI355X": Datasheet(157.3, X, 2500, 2500, 5000, 5000, 10000, 8000, 294912, _MI350,
                        ("MI355X VF", "MI355X OAM")),
}
# fmt: on
