"""Hypothesis strategies that several parsers' tests share."""

from hypothesis import strategies as st

scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=12)
)


def json_values(keys=("a", "b"), leaves=scalars):
    def holders(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner)

    return st.recursive(leaves, holders, max_leaves=8)


def soup(*tokens, most=14):
    """Text made of a syntax's own pieces, which random characters would never hit on."""
    return st.lists(st.sampled_from(tokens), max_size=most).map("".join)


@st.composite
def damaged(draw, value, replacements):
    """A valid JSON value with one of its parts, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(replacements)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)) == 5:
        del copy[key]
    else:
        copy[key] = draw(damaged(value[key], replacements))
    return copy


cell_soup = soup(*"[]{}(),:'\"\\\n\r 1#", "'a'", "1j", '"\\ud800"', "'role'", "None", "1e999")
oddities = json_values(("role", "content", "text"), scalars | cell_soup)
_words = soup("word", " ", "\n", "'", '"', "}", "\\", "é").map("a{}z".format)
conversations = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": _words}),
    min_size=1,
    max_size=4,
)
TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
