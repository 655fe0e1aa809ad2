"""Our few lines reach the console once, however the program has set up its logging."""

import pytest

from memopt_core import _logs
from support import python

PROGRAM = """
import logging, runpy, sys
sys.stderr = sys.stdout
{}
logs = runpy.run_path("{}")
logs["announce"]("summary")
logs["logger"].warning("advice")
"""
DROPS_INFO = """
class Own(logging.Logger):
    def filter(self, record):
        return record.levelno > logging.INFO
logging.setLoggerClass(Own)
"""


@pytest.mark.parametrize(
    ("set_up", "shown"),
    [
        ("", "[memopt] summary\n[memopt] advice\n"),
        ("logging.basicConfig(format='%(message)s')", "summary\nadvice\n"),
        ("logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR')", "[memopt] summary\n[memopt] advice\n"),
        (
            "logging.basicConfig(format='%(message)s'); logging.root.handlers[0].addFilter(lambda r: r.levelno > 20)",
            "[memopt] summary\nadvice\n",
        ),
        (DROPS_INFO, "[memopt] summary\n[memopt] advice\n"),
        ("logging.basicConfig(filename='log.txt')", ""),
        ("logging.getLogger('memopt').setLevel('WARNING')", "[memopt] advice\n"),
    ],
)
def test_what_the_console_shows(set_up, shown, tmp_path):
    assert python("-c", PROGRAM.format(set_up, _logs.__file__), cwd=tmp_path) == shown
