import shutil
import zipfile

from support import ROOT, python

SOURCES = {"memopt_core": ROOT, "memopt_integrations": ROOT / "integrations", "memopt_fairseq": ROOT / "plugins"}


def test_the_wheel_holds_every_module(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = [(base, path) for package, base in SOURCES.items() for path in (base / package).rglob("*")]
    assert packed == {str(path.relative_to(base)) for base, path in files if path.suffix in (".py", ".typed")}
