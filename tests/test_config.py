import pickle
from pathlib import Path

import pytest

from mpr.config import load_config
from mpr.errors import InputError
from mpr.models.spec import PROVIDERS

URL, OTHER = "http://127.0.0.1:8000/v1", "http://127.0.0.1:9000/v1"
SERVED = f"""
[actor]
model = "qwen3:32b"
base_url = "{URL}"
api_key_env = "MINE"
input_price = 1
temperature = 0.5
extra_body = {{ Top-K = 3 }}
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, **flags):
    Path("mpr.toml").write_text(text)
    return load_config(flags)


def test_nothing_is_set_by_default():
    config = load_config()
    assert set(config.model_dump().values()) == {None}
    assert (config.role("actor"), config.embedder) == (None, None)


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    monkeypatch.setenv("MPR_SEED", "2")
    monkeypatch.setenv("MPR_TASKS", "2")
    monkeypatch.setenv("MPR_ROUNDS", "")
    config = load("seed = 3\ntasks = 3\nrounds = 3", seed=0, tasks=None)
    assert (config.seed, config.tasks, config.rounds) == (0, 2, 3)


def test_which_model_a_role_gets():
    text = 'model = "local"\n' + SERVED
    assert [load(text).role(r).model for r in ("actor", "distiller")] == ["qwen3:32b", "local"]
    assert load(text, model="lexical").role("actor").model == "lexical"
    config = load(text, model="lexical", actor_model="local")
    assert [config.role(r).model for r in ("actor", "reflector")] == ["local", "lexical"]


@pytest.mark.parametrize("model", ["local", "lexical", "openai:gpt-4.1", "anthropic:big"])
def test_one_models_server_never_leaks_to_another_provider(model):
    actor = load(SERVED, model=model).role("actor")
    assert (actor.base_url, actor.api_key_env, actor.input_price) == (None, None, None)
    assert (actor.extra_body, actor.temperature) == ({}, 0.5)
    assert load(f'model = "m"\nbase_url = "{URL}"', model=model).role("actor").base_url is None


def test_another_model_on_the_same_server_keeps_the_key_but_not_the_price():
    actor = load(SERVED, model="qwen3:8b").role("actor")
    assert (actor.base_url, actor.api_key_env, actor.input_price) == (URL, "MINE", None)


def test_a_key_does_not_follow_to_another_server():
    assert load(SERVED, base_url=URL).role("actor").api_key_env == "MINE"
    actor = load(SERVED, base_url=OTHER).role("actor")
    assert (actor.base_url, actor.api_key_env) == (OTHER, None)


def test_a_base_url_serves_the_model_that_needs_one():
    config = load("", model="openai:gpt-4.1", actor_model="qwen3:32b", base_url=URL)
    assert (config.role("actor").base_url, config.role("distiller").base_url) == (URL, None)
    assert load("", model="openai:m", base_url=URL).role("actor").base_url == URL
    assert load(f'base_url = "{URL}"', model="m").role("actor").base_url == URL


def test_the_embedder_has_only_its_own_table():
    config = load('[embedder]\nmodel = "openai:small"', model="m", base_url=URL)
    assert (config.embedder.model, config.embedder.base_url) == ("openai:small", None)


def test_a_profile_overrides_the_file_and_survives_a_pickle():
    config = pickle.loads(pickle.dumps(load(f'seed = 1\n{SERVED}[profiles.Free]\nmodel = "local"')))
    free = config.profile("Free")
    assert (free.seed, free.role("actor").model, free.role("actor").base_url) == (1, "local", None)
    with pytest.raises(InputError, match="Profiles: Free"):
        config.profile("paid")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding):
    clean = load(SERVED).role("actor")
    typed = SERVED.replace("[actor]", "[Actor]").replace("base_url", "Base-URL")
    Path("mpr.toml").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    assert load_config().role("actor") == clean
    assert clean.extra_body == {"Top-K": 3}


def test_temperature_can_be_left_out():
    assert load('[actor]\ntemperature = "none"', model="m").role("actor").temperature is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'x'", "Did you mean model"),
        ("[actor]\ntemprature = 1", r"\[actor\]: temprature.*Did you mean temperature"),
        ("[profiles.a]\nsed = 1", "profile a: sed"),
        ("temperature = 1", "role's table"),
        ("[actor]\nseed = 1", "at the top"),
        ("actor = 'x'", "write a table"),
        ("model = \u201cx\u201d", "smart quotes"),
        ('data = "C:\\games"', "single quotes"),
        ("```toml\nseed = 1\n```", "Markdown fence"),
        ("max-steps = 1\nmax_steps = 2", "twice"),
        ("workers = 0", "workers.*greater than or equal to 1"),
        ("workers = true", "workers"),
        ("max_cost = nan", "finite"),
        ("base_url = 'me:secret@localhost:8000'", "write a URL"),
        ("[actor]\napi_key = 'secret'", "api_key_env"),
        ("[actor]\napi_key_env = 'sk-secret'", "not the key"),
        ("api_key = secret", "line 1"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * 300_000, "limit", id="large"),
    ],
)
def test_a_bad_file_names_the_cause_and_no_value(text, message):
    with pytest.raises(InputError, match=message) as caught:
        load(text)
    assert "secret" not in str(caught.value)


def test_a_bad_flag_or_variable_is_named_as_it_was_written(monkeypatch):
    with pytest.raises(InputError, match="--max-steps"):
        load_config({"max_steps": 0})
    monkeypatch.setenv("MPR_SEED", "many")
    with pytest.raises(InputError, match="MPR_SEED"):
        load_config()
    monkeypatch.setenv("MPR_MODLE", "x")
    with pytest.raises(InputError, match="Did you mean MPR_MODEL"):
        load_config()


def test_a_named_file_must_exist_and_may_name_a_key_variable(monkeypatch):
    monkeypatch.setenv("MPR_CONFIG", "other.toml")
    monkeypatch.setenv("MPR_KEY", "k")
    with pytest.raises(InputError, match="Cannot read"):
        load_config()
    Path("other.toml").write_text("seed = 5\n[actor]\napi_key_env = 'MPR_KEY'")
    assert load_config().seed == 5


def test_providers_are_langchains():
    from langchain.chat_models.base import _BUILTIN_PROVIDERS

    assert set(PROVIDERS.split()) == set(_BUILTIN_PROVIDERS)


def test_a_database_url_stays_as_written_and_is_never_shown(monkeypatch):
    url = "postgresql://me:hunter2@127.0.0.1/turns"
    monkeypatch.setenv("MPR_CONVERSATIONS", url)
    config = load_config().but(namespace="shop")
    assert (config.conversations, config.namespace) == (url, "shop")
    assert "hunter2" not in repr(config)
