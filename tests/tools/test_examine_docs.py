import re

from tests.support import ROOT


def test_the_examples_on_the_page_run(tmp_path):
    page = (ROOT / "docs" / "examinations.md").read_text()

    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"__name__": "examples"})

    assert (tmp_path / "sweep.svg").exists()
