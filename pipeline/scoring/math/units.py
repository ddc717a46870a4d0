"""Takes the unit off a quantity."""

import re
from dataclasses import dataclass

_SYNONYMS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    | in inch inche | ft foot feet | yd yard | mi mile | acre | ha hectare | unit
    | mg milligram | g gram | kg kilogram | lb pound | oz ounce | ton tonne
    | ml milliliter millilitre | l liter litre | gal gallon | cup
    | s sec second | min minute | h hr hour | day | week | month | yr year
    | deg degree | rad radian | c celsius | f fahrenheit | usd dollar | cent | eur euro
    | square sq | cubic cu | north | south | east | west | hz | kw | kwh | mol
    | n newton | j joule | kj | v volt | w watt | pa pascal | pt point | pc piece | cal calorie
"""
_UNITS = {name: names.split()[0] for names in _SYNONYMS.split("|") for name in names.split()}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
# After a number these change or doubt its value, so they are no unit.
_QUALIFIER = re.compile(
    r"(?:not?|never|wrong|incorrect|maybe|perhaps|possibly|probably|more|less|fewer|least|most"
    r"|greater|plus|minus|over|under|above|below|squared|cubed|factorial|root|power|negative"
    r"|half|halve|third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th"
    r"|one|two|three|four|five|six|seven|eight|nine|ten)s?"
)
_SMALL_WORD = re.compile("an?|of|in|at|on|to|per|more|fewer")
_LAST_WORD = re.compile(
    r"(?:\\text\{(?P<letter>[a-zA-Z])\}"
    r"|(?<![\\a-zA-Z])(?P<word>[a-z]+-[a-z]{4,}|[a-zA-Z]+)\.?|(?P<deg>\^\\circ))"
    r"(?: ?\^ ?(?:(?P<power>\d)|\{(?P<braced_power>-?\d)\}))? ?$"
)
_IN_BRACKETS = re.compile(
    r"(?P<value>.*(?:[\d}%]|\\pi))(?P<gap> ?)[(\[] ?(?P<unit>[^()\[\]]*?) ?[)\]]"
)
_NOUNS = re.compile(r"(?:[a-zA-Z]-(?=[a-z]{4}))?[a-zA-Z]{2,}(?:[-' .]+[a-zA-Z]+)*[.']?")
_TAKES_ANGLE = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc|circ)")
_VARIABLES = re.compile("[a-dkmnp-tx-z]{1,4}")


@dataclass(frozen=True)
class Quantity:
    value: str
    units: frozenset[str] = frozenset()
    """The measures that we know, by one name each. Counted things ("apples") are left out."""


def is_word(letters: str) -> bool:
    """As opposed to a product of variables, such as `abc` or `mgh`."""
    return len(letters) > 2 and bool(re.search("[aeiou]", letters)) and not is_monomial(letters)


def is_monomial(letters: str) -> bool:
    return bool(_VARIABLES.fullmatch(letters)) and list(letters) == sorted(set(letters))


def quantity(text: str, bare_letters: bool) -> Quantity:
    """With `bare_letters`, the m of `5 m` is a unit and not a variable."""
    if (bracketed := _IN_BRACKETS.fullmatch(text)) and (found := _bracketed_unit(bracketed)):
        return found
    text = re.sub(r"\b(?:mph|kph)\b", lambda f: "mi/hr" if f[0] == "mph" else "km/hr", text)
    text = re.sub(r"(?<=[a-z]{2}) squared$", "^2", text)
    text = re.sub(r"(?<=[a-z]{2}) cubed$", "^3", text)
    text = re.sub(r"\b(m|km|ft|mi) ?/ ?([sh])\b", r"\1 per \\text{\2}", text)
    text = re.sub(r"\bm per\b", "meter per", text)
    best, rest, units, scale = Quantity(text), text, set[str](), 1
    while (last := _LAST_WORD.search(rest)) and (before := rest[: last.start()]).strip():
        word = (last["letter"] or last["word"] or "deg").lower()
        singular = word.removesuffix("s") if len(word) > 2 else word
        unit = _UNITS.get(word) or _UNITS.get(singular)
        if singular in _SCALES:
            scale *= _SCALES[singular]
        elif rest != text and _SMALL_WORD.fullmatch(word):
            unit = None
        elif not _can_be_unit(last, before, unit is not None, bare_letters):
            break
        if unit and unit != "unit":
            units.add(unit)
        if power := last["power"] or last["braced_power"]:
            units.add({"2": "square", "3": "cubic"}.get(power, power))
        rest = before.rstrip(" /")
        if re.search(r"(?:[\d)}%!]|\\pi)$", rest) and not before.rstrip().endswith("/"):
            best = Quantity(rest if scale == 1 else rf"({rest})\cdot {scale}", frozenset(units))
    return best


def _bracketed_unit(found: re.Match[str]) -> Quantity | None:
    """As in `9 (marbles)`. None for a factor, as in `2(m)` or `9 (x+1)`, or a remark."""
    value, unit = found["value"], re.sub(r"(?<=[a-z]{2})([23])$", r"^\1", found["unit"])
    if unit in ("", "%"):  # `5 ($)` has lost its sign by now
        return Quantity(value + unit)
    spaced = f"{value} {unit}"
    if (measure := quantity(spaced, bare_letters=bool(found["gap"]))).value != spaced:
        is_whole = measure.value == value or measure.value.startswith(f"({value})")
        return measure if is_whole else None
    words = re.findall("[a-zA-Z]+", unit)
    if not _NOUNS.fullmatch(unit) or any(w == "or" or _QUALIFIER.fullmatch(w) for w in words):
        return None
    is_noun = any(is_word(word) or re.fullmatch("[A-Z]{2,}s", word) for word in words)
    return Quantity(value) if is_noun else None


def _can_be_unit(last: re.Match[str], before: str, known: bool, bare_letters: bool) -> bool:
    if last["deg"]:
        return not _TAKES_ANGLE.search(before)
    word = last["word"]
    if (word or last["letter"]) in ("C", "F"):
        return before.rstrip().endswith(r"\circ")
    if word is None:
        return known
    if known and len(word) > 1:
        return True
    if not before.endswith((" ", "/")) or _QUALIFIER.fullmatch(word.lower()):
        return False
    if known:
        return bare_letters and word in "mgshlL"
    return is_word(word)
