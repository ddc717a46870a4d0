import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import lookup, parse_value, read_recipe, with_fields
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.validation import field_names, validate_recipe
from support.strategies import json_values, soup

yaml_soup = soup(
    *("[", "]", "{", "}", ": ", ", ", "\n", "  ", "- ", "? ", "'", '"', "&a ", "*a", "<<: ", "1"),
    *("!!bool ", "!!int ", "!!set ", "!!map ", "!!timestamp ", "!!binary ", "2024-13-01", "x"),
    *("\nenv: ", "\nextends: ", "\nsmall: ", "\nlabels: ", "math", "~nobody-at-all", '"\\0"'),
)
FIELDS = sorted({*field_names(Recipe), "env.tasks", "env.rewards", "env.shaping"})


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "recipe.yaml"

    def read(text, small=False):
        path.write_text(text)
        return read_recipe(str(path), small=small)

    return read


@given(json_values(), st.booleans())
def test_a_recipe_comes_back_with_its_aliases(read, value, flow):
    tree = {"one": value, "again": [value, value]}
    assert read(yaml.safe_dump(tree, default_flow_style=flow)) == tree


@settings(max_examples=400)
@given(yaml_soup, st.booleans())
@example("!!bool x", False)
@example("!!map [x]", False)
@example("!!timestamp x", False)
@example("&a [*a]", False)
@example("1\nlabels: ~nobody-at-all", False)
@example("1\nextends: ~nobody-at-all", False)
@example("1\nextends: " + "x" * 5000, False)
@example("1\nextends: math\n1: x", False)
def test_any_text_is_a_recipe_or_our_own_error(read, text, small):
    with suppress(InputError):
        assert isinstance(
            validate_recipe(read(f"seed: {text}", small), "mine", settings_class), Recipe
        )


@settings(max_examples=400)
@given(st.sampled_from(FIELDS), json_values(("path", "name", "model", "function")))
def test_any_value_of_any_field_is_taken_or_refused_by_us(field, value):
    tree = {"env": {"name": "humor"}, "policy": {"model": "m"}}
    with suppress(InputError):
        assert isinstance(
            validate_recipe(with_fields(tree, {field: value}), "mine", settings_class), Recipe
        )


@given(json_values(leaves=st.none() | st.booleans() | st.integers(-(10**18), 10**18) | yaml_soup))
def test_set_reads_json(value):
    assert parse_value(json.dumps(value)) == value


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_set_reads_any_number_exactly(number):
    assert parse_value(repr(number)) == number


@given(yaml_soup)
@example("!!bool x]")
def test_set_leaves_words_alone_and_otherwise_agrees_with_pyyaml(text):
    assert parse_value(f"say {text}") == f"say {text}"
    try:
        expected = yaml.safe_load(f"[{text}")
    except Exception:
        expected = f"[{text}"
    with suppress(InputError):
        assert parse_value(f"[{text}") == expected


@given(st.lists(st.sampled_from("ab"), min_size=1, max_size=5).map(".".join), json_values())
def test_a_field_that_is_set_is_found_and_the_rest_stays(dotted, value):
    tree = with_fields({"a": 1, "other": {"a": 2}}, {dotted: value})
    assert (lookup(tree, dotted), tree["other"]) == (value, {"a": 2})
