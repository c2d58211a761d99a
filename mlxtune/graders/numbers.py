"""Read the numbers in a text, as people and LaTeX write them. Nothing is evaluated as code."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_MOST_DIGITS = 400
_HIGHEST_EXPONENT = 400

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-")
    | dict.fromkeys("\u2044\u2215\uff0f", "/")
    | {"\uff0e": ".", "\u066b": ".", "\u066c": ",", "\uff05": "%", "\u03c0": "\\pi "}
    | {"\u221a": "\\sqrt "}
)
_MINUS = "\u2212"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Every fraction becomes \frac{a}{b}.
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac ?(\d)(?=\{)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]{1,40}\})(\d)", r"\1{\2}"),
        # LaTeX's styles and escapes go.
        (r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]{0,80})\}", r"\1"),
        (r"\\!|\\left|\\right(?!arrow)", ""),
        (r"\\([%$])", r"\1"),
        (r"\{([,.])\}", r"\1"),
        # A thin space or the like is a comma between thousands, and elsewhere a space.
        (r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f_'\u2019~])(?=\d{3}(?!\d))", ","),
        (r"\\[,;: ]|[\u00a0\u2009\u202f]", " "),
        # A command such as \approx is no word that a dash could join.
        (r"(\\[a-z]{2,12})(?=-)", r"\1 "),
        # Unlike a hyphen, which may start an item of a list, these are signs even before a space.
        (rf"(?<![\d)] ){_MINUS} ?|{_MINUS}", "-"),
        (r"([=({\[] ?|(?<!\S)\$\$? ?)- ", r"\1-"),
    ]
]

# Repeats are bounded or possessive, so that no text takes more than linear time.
_DECIMAL = r"""(?:
    [1-9]\d{0,2}(?:\.\d{3}){1,8}+,\d++                                        # 1.234,5
  | [1-9]\d{0,2}(?:\.\d{3}){2,8}+(?!\d)                                       # 1.234.567
  | (?!0)\d{1,3}(?:,\d\d){0,8}(?:,\d{3}(?!\d))++(?:\.\d++)?                   # 1,234.5 or 1,00,000
  | (?<!\d[ ])(?:[1-9]\d?|[1-9]\d\d(?=[ ]0))(?:[ ]\d{3}(?!\d))++(?:\.\d++)?   # 1 234
  | (?<![,(\[])\d++,\d++(?![,.]\d)                                            # 0,5 but not (0,5)
  | \d++(?:\.\d++)?                                                           # 12.5
  | (?<![a-zA-Z\d.)])\.\d++                                                   # .5
)"""
_EXPONENT = r"(?:[ ]?\^[ ]?(?:\{[ ]?[-+]?\d++[ ]?\}|\([-+]?\d++\)|[-+]?\d++)|\*\*-?\d++)"
_TIMES = r"[ ]?(?:\\times|\\cdot|[x*\u00d7\u00b7\u22c5])[ ]?"
_TERM = rf"(?>{_DECIMAL})(?:[eE][-+]?\d++|{_TIMES}10{_EXPONENT}|{_EXPONENT})?+"
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,80}+\}){0,80}+\}"
_SYMBOL = rf"(?:\\pi\b[ ]?|\\sqrt(?:\[\d\])?[ ]?(?:{_GROUP}|\(\d++\)|\d++))"
_NUMBER = re.compile(
    rf"""
    [a-zA-Z)}}](?:{_EXPONENT}|_\{{?\d++)   # The 2 of m^2 or x_2 is no number of its own.
  | (?P<number>
      # After a word or a number, a dash joins or subtracts. Scripts without spaces cannot tell.
      (?P<minus>(?<![0-9a-zA-Z\u00c0-\u0dff)%-])-[$€£¥]?)?
      (?:
          (?P<literal>   # A time, a date or a version, or a multiple of a root or of pi.
              \d++(?::\d++)++ | \d++(?:/\d++){{2,}}+ | \d++(?:\.\d++){{2,8}}+(?<!\.\d{{3}})(?!,\d)
            | (?:{_TERM}(?:[ ]?/[ ]?|[ ])?)?{_SYMBOL}++(?:/{_TERM})?
          )
        | (?:(?P<whole>\d++)[ ]?)?\\frac\{{[ ]?(?P<above>-?{_TERM})[ ]?\}}
                                       \{{[ ]?(?P<below>-?{_TERM})[ ]?\}}
        | (?P<formula>\\frac{_GROUP}{_GROUP})
        | (?P<mixed>\d++)[ ](?P<part>\d{{1,2}})/(?P<of>\d{{1,3}})(?![\d/])
        | (?P<term>{_TERM})(?:[ ]?/[ ]?(?P<divisor>-?{_TERM}))?
      )
    )
    (?P<percent>[ ]?(?:%|percent\b))?
    """,
    re.VERBOSE,
)
_TERM_PARTS = re.compile(
    rf"(?P<minus>-)?(?P<digits>{_DECIMAL})(?P<scientific>[eE]|{_TIMES}10)?(?P<exponent>.*)",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    """A number from a text. One without an exact value, such as a root or a time, stays text."""

    value: Fraction | str
    is_percentage: bool

    def equals(self, other: "Number") -> bool:
        """Compare values. 50% is both 50 and 0.5, since either may be meant."""
        if self.is_percentage == other.is_percentage:
            return self.value == other.value
        share, plain = (self, other) if self.is_percentage else (other, self)
        return isinstance(share.value, Fraction) and plain.value in (share.value, share.value / 100)


def final_number(text: str) -> Number | None:
    """Return the last number in the last `\\boxed{}`, or failing that the last in the text."""
    for part in (_boxed(text), text):
        found = [each for each in _NUMBER.finditer(normalized(part)) if each["number"]]
        if found:
            return Number(_value(found[-1]), bool(found[-1]["percent"]))
    return None


def number_spans(text: str) -> list[tuple[int, int]]:
    """Return where each number of a `normalized` text starts and ends."""
    return [each.span("number") for each in _NUMBER.finditer(text) if each["number"]]


def normalized(text: str) -> str:
    """Return the text with one spelling for each sign, separator, exponent and fraction."""
    text = re.sub("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", _as_exponent, text)
    text = re.sub("[¼-¾⅐-⅞]", _as_latex, text).translate(_CHARACTERS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _as_exponent(superscript: re.Match[str]) -> str:
    return "^" + superscript[0].translate(_SUPERSCRIPTS)


def _as_latex(fraction: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", fraction[0]).split("\u2044")
    return f"\\frac{{{above}}}{{{below}}}"


def _boxed(text: str) -> str:
    """Return the last box's argument, or nothing if there is none or it is never closed."""
    _, box, rest = text.rpartition("\\boxed{")
    if not box:
        return ""
    depth = 1
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return "{" + rest[: brace.end()]
    return ""


def _value(found: re.Match[str]) -> Fraction | str:
    """Return the exact value of a match of `_NUMBER`, or its text if it has none."""
    as_written = found["number"].replace(" ", "")
    if found["literal"] or found["formula"] or len(as_written) > _MOST_DIGITS:
        return re.sub(r"\\sqrt[{(](\d+)[})]", r"\\sqrt\1", as_written)
    above = found["above"] or found["part"] or found["term"]
    below = found["below"] or found["of"] or found["divisor"] or "1"
    try:
        value = int(found["whole"] or found["mixed"] or 0) + _term(above) / _term(below)
    except (ZeroDivisionError, OverflowError):
        return as_written
    return -value if found["minus"] else value


def _term(text: str) -> Fraction:
    """Return the value of a decimal with any sign and exponent."""
    parts = _TERM_PARTS.fullmatch(text)
    assert parts
    value = _decimal(parts["digits"])
    if parts["exponent"]:
        exponent = int(re.sub(r"[^-\d]", "", parts["exponent"]))
        if abs(exponent) > _HIGHEST_EXPONENT:
            raise OverflowError
        if parts["scientific"]:
            value *= Fraction(10) ** exponent
        else:
            value **= exponent
    return -value if parts["minus"] else value


def _decimal(text: str) -> Fraction:
    """Read digits whose points and commas are either separators of thousands or a decimal mark."""
    text = text.replace(" ", "")
    if re.fullmatch(r"(?!0)\d{1,3}(,\d\d)*(,\d{3})+(\.\d+)?", text):
        return Fraction(text.replace(",", ""))
    if "," in text or text.count(".") > 1:
        return Fraction(text.replace(".", "").replace(",", "."))
    return Fraction(text)
