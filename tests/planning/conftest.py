import pytest


@pytest.fixture
def spec(tmp_path):
    from architectures import config

    def save(settings, **changes):
        chosen = config(settings, **changes) if isinstance(settings, str) else settings
        chosen.save_pretrained(tmp_path)
        return f"hf:{tmp_path}"

    return save
