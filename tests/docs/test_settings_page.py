import pytest

from callgate_gateway.config.file_schemas import MODELS
from callgate_registry.models import FileModel
from scripts.settings_page import PAGE, Tables, render


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "run: python -m scripts.settings_page"


@pytest.mark.parametrize("model", MODELS.values())
def test_every_key_at_any_depth_is_on_the_page_with_its_description(model):
    schema, page = model.model_json_schema(), render()
    for each in (schema, *schema["$defs"].values()):
        for key, field in each.get("properties", {}).items():
            description = " ".join(field["description"].split())
            assert any(f"{key}` |" in row and description in row for row in page.splitlines()), key


def test_a_key_with_no_description_stops_the_page():
    class Bare(FileModel):
        mystery: int = 1

    with pytest.raises(ValueError, match=r"Bare\.mystery has no docstring"):
        Tables(Bare).whole()
