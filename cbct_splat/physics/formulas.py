"""Chemical formulas, which count atoms, and the names of alloys, which count mass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from cbct_splat.errors import InputError
from cbct_splat.physics.material_names import NAMES

_NONMETALS = {"H", "He", "B", "C", "N", "O", "F", "Ne", "P", "S", "Cl", "Ar", "As", "Se", "Br", "Kr", "Te", "I", "Xe"}
_ALLOYED_METALLOIDS = {"Si", "Ge", "Sb"}  # in a metal, as in Al88Si12, they count as metals
_CAPITAL_FORMULAS = {"CH", "KF", "KOH", "HCN", "VC", "VN"}  # that abbreviate nothing
_FORMULA_OR_ELEMENT = {"CO", "HF", "NO"}
_SUM_TOLERANCE = 0.051  # per cent, for numbers rounded to a tenth
_MOST_ATOMS = 13  # of one metal to one of another, as in NaZn13. The 30 of CuZn30 is a share of the mass
_SYMBOL, _NUMBER = "[A-Z][a-z]?", r"\d+(?:\.\d+)?"


@cache
def _symbols() -> frozenset[str]:
    import xraylib

    return frozenset(xraylib.AtomicNumberToSymbol(z) for z in range(1, 99))


def element_symbol(text: str) -> str | None:
    """The symbol that `text` is, in any case."""
    return text.capitalize() if text.capitalize() in _symbols() and text not in _FORMULA_OR_ELEMENT else None


def mass_fractions(parts: Mapping[str, float]) -> dict[int, float]:
    """Each element's share of the mass, by atomic number, in a mixture of formulas by weight."""
    import xraylib

    shares, total = defaultdict[int, float](float), sum(parts.values())
    for formula, weight in parts.items():
        found = xraylib.CompoundParser(formula)
        for z, share in zip(found["Elements"], found["massFractions"], strict=True):
            shares[z] += share * weight / total
    return dict(sorted(shares.items()))


def is_compound(text: str) -> bool:
    """Whether the case of `text` marks it as a formula, as that of TiN does and that of TIN or Tin does not."""
    symbols = re.findall(_SYMBOL, text)
    return not text.isupper() and "".join(symbols) == text and _symbols().issuperset(symbols)


def alloy_by_weight(text: str) -> dict[str, float] | None:
    """Each metal's per cent, from Sn63Pb37, 63Sn-37Pb or Sn-3Ag-0.5Cu. None if `text` is no such name."""
    bare, word = re.sub(r"[\s/%-]", "", text), "[A-Za-z]{1,2}"
    if re.fullmatch(f"(?:{word}{_NUMBER})+", bare):
        parts = [(name, float(share)) for name, share in re.findall(f"({word})({_NUMBER})", bare)]
    elif (match := re.fullmatch(f"({word})?(?:{_NUMBER}{word})+", bare)) and (not match[1] or "-" in text):
        parts = [(name, float(share)) for share, name in re.findall(f"({_NUMBER})({word})", bare)]
        parts += [(match[1], 100 - sum(share for _, share in parts))] if match[1] else []
    else:
        return None
    shares = {name.capitalize(): share for name, share in parts}
    are_metals = (
        _symbols() - _NONMETALS >= set(shares) and max(shares, key=shares.__getitem__) not in _ALLOYED_METALLOIDS
    )
    is_whole = abs(sum(shares.values()) - 100) < _SUM_TOLERANCE and min(shares.values()) > 0
    return shares if are_metals and is_whole and len(shares) > 1 else None


def check_is_formula(text: str) -> None:
    """Refuse what only happens to parse as a formula."""
    is_abbreviation = re.fullmatch("[A-Z]{2,}", text) and text not in _CAPITAL_FORMULAS
    is_grade = re.fullmatch(r"[A-Z]+\d{2,}[A-Z]*|[A-Z][a-z]\d{2,}[A-Z]?", text)  # S235, SN100C, Al5083
    numbered = re.fullmatch(r"([A-Z]+)\d", text)  # PC5, but not CO2
    if is_abbreviation or is_grade or (numbered and numbered[1] in NAMES):
        raise InputError(
            f"cannot read the material {text!r}, which is no known name and may be an abbreviation or a grade: "
            "give its formula with every count, and its density in g/cm^3, as in C2H3Cl1:1.4"
        )
    parts = re.findall(f"({_SYMBOL})({_NUMBER})?", text)
    is_metallic = len(parts) > 1 and not parts[0][1] and not _NONMETALS & {symbol for symbol, _ in parts}
    if is_metallic and max(float(count or 1) for _, count in parts) > _MOST_ATOMS:
        raise InputError(
            f"cannot read the material {text!r}, whose numbers may count mass or atoms: for per cent by weight make "
            "them sum to 100, as in Cu70Zn30, and for atoms give every count, as in Cu1Zn30"
        )
