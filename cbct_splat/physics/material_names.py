"""What a lab calls its materials. docs/materials.md lists them.

A composition is a NIST compound, a formula, or formulas with their per cent by weight. A density is in g/cm^3, and is
None where the NIST compound or the element has its own.
"""

from __future__ import annotations

from collections.abc import Mapping

Composition = str | Mapping[str, float]

_SODA_LIME = {"SiO2": 73, "Na2O": 14, "CaO": 9, "MgO": 4}
_E_GLASS_IN_BROMINATED_EPOXY = {"SiO2": 33, "CaO": 13, "Al2O3": 8.5, "B2O3": 4.5, "MgO": 1, "C21H24O4": 34, "Br": 6}

# The spellings of one material, apart by commas. Case, spaces and hyphens do not count.
_TABLE: dict[str, tuple[Composition, float | None]] = {
    # Tissues, teeth and their stand-ins
    "water, H2O": ("Water, Liquid", None),
    "air": ("Air, Dry (near sea level)", None),
    "tissue, soft tissue": ("Tissue, Soft (ICRP)", None),
    "muscle": ("Muscle, Skeletal", None),
    "fat, adipose": ("Adipose Tissue (ICRP)", None),
    "bone, cortical bone": ("Bone, Cortical (ICRP)", None),
    "hydroxyapatite, hydroxylapatite, HA, HAp, CaHA": ("Ca5(PO4)3OH", 3.16),
    "TCP, tricalcium phosphate": ("Ca3(PO4)2", 3.07),
    "enamel": ({"Ca5(PO4)3OH": 96, "H2O": 3, "C4H6N2O2": 1}, 2.95),
    "dentin, dentine": ({"Ca5(PO4)3OH": 70, "H2O": 10, "C4H6N2O2": 20}, 2.14),
    "ethanol": ("Ethyl Alcohol", None),
    "paraffin, wax": ("Paraffin Wax", None),
    # Plastics
    "PE, polyethylene, polythene": ("C2H4", 0.94),
    "HDPE, PE-HD": ("C2H4", 0.955),
    "LDPE, PE-LD, LLDPE": ("C2H4", 0.92),
    "UHMWPE, PE-UHMW": ("C2H4", 0.935),
    "PP, polypropylene": ("C3H6", 0.9),
    "PS, polystyrene, HIPS": ("C8H8", 1.06),
    "PVC, uPVC, PVC-U": ("C2H3Cl", 1.4),
    "PU, PUR, TPU, polyurethane": ("C25H42N2O6", 1.2),
    "PC, polycarbonate, Makrolon, Lexan": ("C16H14O3", 1.2),
    "PMMA, acrylic, Perspex, Plexiglas, Plexiglass, Lucite": ("C5H8O2", 1.19),
    "PET, polyester, Mylar": ("C10H8O4", 1.38),
    "PETG": ("C12H12O4", 1.27),
    "PBT": ("C12H12O4", 1.31),
    "PLA, PLLA, polylactide, polylactic acid": ("C3H4O2", 1.24),
    "PCL, polycaprolactone": ("C6H10O2", 1.145),
    "PVA, PVOH": ("C2H4O", 1.25),
    "ABS": ("C15H17N", 1.05),
    "POM, POM-C, POM-H, acetal, Delrin": ("CH2O", 1.41),
    "nylon, polyamide, PA, PA6, PA66, PA6.6, nylon 6, nylon 66, nylon 6.6": ("C6H11NO", 1.14),
    "PA11, nylon 11": ("C11H21NO", 1.04),
    "PA12, nylon 12": ("C12H23NO", 1.01),
    "PEEK": ("C19H12O3", 1.31),
    "PEKK": ("C20H12O3", 1.29),
    "PI, polyimide, Kapton": ("C22H10N2O5", 1.42),
    "PEI, Ultem": ("C37H24N2O6", 1.27),
    "PPS": ("C6H4S", 1.35),
    "PSU, polysulfone": ("C27H22O4S", 1.24),
    "PPSU": ("C24H16O4S", 1.29),
    "PES, PESU": ("C12H8O3S", 1.37),
    "PTFE, Teflon, polytetrafluoroethylene": ("C2F4", 2.2),
    "FEP, PFA": ("C2F4", 2.15),
    "PVDF": ("C2H2F2", 1.78),
    "silicone, PDMS": ("C2H6OSi", 1.0),
    "rubber": ("Rubber, Natural", None),
    "epoxy, epoxy resin": ("C21H24O4", 1.2),
    "CFRP": ({"C": 68, "C21H24O4": 32}, 1.55),
    "FR4, glass epoxy": (_E_GLASS_IN_BROMINATED_EPOXY, 1.85),
    # Ceramics, minerals and scintillators
    "alumina": ("Aluminum Oxide", None),
    "zirconia, YSZ, Y-TZP, 3Y-TZP": ("ZrO2", 6.05),
    "quartz": ("SiO2", 2.65),
    "silica, fused silica": ("SiO2", 2.2),
    "glass, soda-lime glass": (_SODA_LIME, 2.5),
    "borosilicate, borosilicate glass, Pyrex": ("Glass, Pyrex", None),
    "calcite": ("CaCO3", 2.71),
    "concrete": ("Concrete, Portland", None),
    "graphite": ("C", 2.2),
    "diamond": ("C", 3.51),
    "SiC, silicon carbide": ("SiC", 3.21),
    "WC, tungsten carbide": ("W1C", 15.6),
    "BN, boron nitride": ("B1N", 2.1),
    "KI": ("Potassium Iodide", None),
    "CsI": ("Cesium Iodide", None),
    "GOS, Gadox": ("Gadolinium Oxysulfide", None),
    # Alloys. The numbers in their names count mass, not atoms
    "steel, carbon steel, mild steel": ("Fe", 7.85),
    "stainless steel, stainless, SS, 304, 304L, 1.4301": ({"Fe": 70.5, "Cr": 18.5, "Ni": 9, "Mn": 1.5, "Si": 0.5}, 7.9),
    "316L, 316, 1.4404": ({"Fe": 66.5, "Cr": 17, "Ni": 12, "Mo": 2.5, "Mn": 1.5, "Si": 0.5}, 8.0),
    "Inconel 718, IN718": ({"Ni": 53, "Cr": 19, "Fe": 18.5, "Nb": 5, "Mo": 3, "Ti": 1, "Al": 0.5}, 8.19),
    "Inconel 625, IN625": ({"Ni": 62, "Cr": 21.5, "Mo": 9, "Fe": 4, "Nb": 3.5}, 8.44),
    "CoCr, CoCrMo, Co28Cr6Mo, cobalt chrome, cobalt chromium": ("Co1.10Cr0.55Mo0.06", 8.3),
    "Ti6Al4V, TiAl6V4, Ti64": ({"Ti": 90, "Al": 6, "V": 4}, 4.43),
    "Ti6Al7Nb, TiAl6Nb7": ({"Ti": 87, "Al": 6, "Nb": 7}, 4.52),
    "nitinol, NiTi": ("NiTi", 6.45),
    "AlSi10Mg": ({"Al": 89.6, "Si": 10, "Mg": 0.4}, 2.67),
    "AlSi7Mg, A356": ({"Al": 92.6, "Si": 7, "Mg": 0.4}, 2.68),
    "AlSi12": ({"Al": 88, "Si": 12}, 2.66),
    "AlSi9Cu3": ({"Al": 87.2, "Si": 9, "Cu": 3, "Fe": 0.8}, 2.75),
    "Al 6061, AA6061": ({"Al": 97.5, "Mg": 1, "Si": 0.6, "Fe": 0.4, "Cu": 0.3, "Cr": 0.2}, 2.7),
    "Al 7075, AA7075": ({"Al": 90.1, "Zn": 5.6, "Mg": 2.5, "Cu": 1.6, "Cr": 0.2}, 2.81),
    "brass, CuZn37": ("Cu0.64Zn0.36", 8.5),
    "CuZn39Pb3": ({"Cu": 58, "Zn": 39, "Pb": 3}, 8.47),
    "bronze, CuSn8": ({"Cu": 92, "Sn": 8}, 8.8),
    "solder, leaded solder, tin-lead solder": ({"Sn": 63, "Pb": 37}, 8.4),
    "SAC305, SAC, lead-free solder": ({"Sn": 96.5, "Ag": 3, "Cu": 0.5}, 7.38),
    "SAC405": ({"Sn": 95.5, "Ag": 4, "Cu": 0.5}, 7.44),
    "SAC387": ({"Sn": 95.5, "Ag": 3.8, "Cu": 0.7}, 7.44),
    "SAC105": ({"Sn": 98.5, "Ag": 1, "Cu": 0.5}, 7.32),
    "amalgam": ("Hg0.25Ag0.32Sn0.11Cu0.03", 11.6),
}
_ELEMENTS = {
    "beryllium": "Be", "carbon": "C", "magnesium": "Mg", "aluminium, aluminum, alu": "Al", "silicon": "Si",
    "titanium": "Ti", "chromium": "Cr", "iron": "Fe", "cobalt": "Co", "nickel": "Ni", "copper": "Cu", "zinc": "Zn",
    "zirconium": "Zr", "niobium": "Nb", "molybdenum": "Mo", "rhodium": "Rh", "palladium": "Pd", "silver": "Ag",
    "tin": "Sn", "iodine": "I", "tantalum": "Ta", "tungsten": "W", "platinum": "Pt", "gold": "Au", "lead": "Pb",
    "bismuth": "Bi",
}  # fmt: skip
_STAINLESS_GRADES = ("304", "304L", "316", "316L")

NAMES: dict[str, tuple[Composition, float | None]] = {
    spelling: entry
    for spellings, entry in (_TABLE | {names: (symbol, None) for names, symbol in _ELEMENTS.items()}).items()
    for spelling in spellings.split(", ")
}
NAMES |= {
    spelling: NAMES[grade]
    for grade in _STAINLESS_GRADES
    for word in ("SS", "SUS", "AISI", "steel", "stainless", "stainless steel")
    for spelling in (f"{word} {grade}", f"{grade} {word}")
}
