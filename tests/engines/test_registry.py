from rollmill.pipeline.engines import registry
from rollmill.pipeline.recipe.engine import ENGINE_TRAITS


def test_the_recipe_and_the_registry_name_the_same_engines():
    assert registry._CLASSES.keys() == ENGINE_TRAITS.keys()
