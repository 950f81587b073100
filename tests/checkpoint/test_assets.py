import pytest

from ling_jax import LingError
from ling_jax.checkpoint.assets import read_assets
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from ling_jax.models.registry import parse_config
from tests.support import edit_json, small_config, user


def assets(folder, chat_format=LING):
    return read_assets(folder, parse_config(small_config()), chat_format)


def test_the_template_file_outranks_the_tokenizer_config(tmp_path):
    assert assets(tmp_path).template is None
    named = [{"name": "other", "template": "x"}, {"name": "default", "template": "{{ eos_token }}"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named, eos_token="END")
    assert assets(tmp_path).template.render(user("Hi")) == "END"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ messages[0].content }}")
    assert assets(tmp_path).template.render(user("Hi")) == "a\nHi"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, (0.6, 0.95, 0)),
        ({"temperature": 1, "top_k": 20, "top_p": None, "unknown": 1}, (1, 0.95, 20)),
        ({"do_sample": False, "temperature": 0.7}, (0, 0.95, 0)),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(tmp_path, given, expected):
    if given:
        edit_json(tmp_path / "generation_config.json", **given)
    sampling = assets(tmp_path).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p is 7"),
        ("generation_config.json", '{\n"top_p": }', "generation_config.json:2: invalid JSON"),
        ("tokenizer.json", "{}", "not a usable tokenizer"),
        ("chat_template.jinja", "{% if %}", "line 1 of the chat template"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LingError, match=message):
        assets(tmp_path)
