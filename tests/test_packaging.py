"""What pyproject.toml puts into a wheel. A checkout works even where these lists are wrong."""

import tomllib

from places import ROOT

SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def source_files():
    """Each with its package. In src/mpr, the other top folders are links, and are not followed."""
    for package, folder in SETUP["package-dir"].items():
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts and path.name[0] != ".":
                yield ".".join([package, *path.parent.relative_to(ROOT / folder).parts]), path


def test_the_listed_packages_are_those_of_the_tree():
    found = {package for package, path in source_files() if path.suffix == ".py"}
    assert sorted(SETUP["packages"]) == sorted(found)


def test_each_prompt_and_asset_is_shipped():
    files = [path for _, path in source_files()]
    homes = {path.parent for path in files if path.suffix == ".py"}
    patterns = SETUP["package-data"]["*"]
    shipped = {path for home in homes for pattern in patterns for path in home.glob(pattern)}
    assert {path for path in files if path.suffix != ".py"} == shipped
