import sys

import pytest

from lmc import plugins


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in's file, and returns the flag that loads it. `plugin.forget()` is as good as a new process."""
    tables = {kind: plugins.everything(kind) and dict(table) for kind, table in plugins.TABLES.items()}
    options = dict(plugins.OPTIONS)

    def write(text):
        (tmp_path / "idea.py").write_text(text)
        return f"--plugin={tmp_path}/idea.py"

    def forget():
        plugins.TABLES.update({kind: dict(table) for kind, table in tables.items()})
        plugins.OPTIONS.clear()
        plugins.OPTIONS.update(options)
        sys.modules.pop("lmc_plugin_idea", None)

    write.forget = forget
    yield write
    forget()
