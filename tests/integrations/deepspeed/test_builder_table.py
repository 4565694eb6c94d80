from integrations.deepspeed.builder_table import SERVED, UNSERVED, builders_in, table
from support import ROOT


def test_every_builder_of_deepspeeds_is_served_or_has_a_reason():
    assert len(theirs := builders_in("**/*.py")) > 25
    assert not theirs - SERVED.keys() - UNSERVED.keys()


def test_the_manual_has_the_table():
    assert table() in (ROOT / "docs" / "deepspeed.md").read_text(), "run builder_table.py"
