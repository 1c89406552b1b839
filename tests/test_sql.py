import gc
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from mpr import sql
from mpr.errors import InputError, StorageError

TABLES = sa.MetaData()
COUNTER = sa.Table("counter", TABLES, sa.Column("n", sa.Integer))


def increment(engine):
    with sql.writing(engine, lock="counter") as db:
        n = db.scalar(sa.select(sa.func.max(COUNTER.c.n))) or 0
        db.execute(COUNTER.insert().values(n=n + 1))


def highest(engine):
    with sql.reading(engine) as db:
        return db.scalar(sa.select(sa.func.max(COUNTER.c.n)))


def test_writers_that_start_at_once_lose_nothing_and_the_files_are_private(tmp_path):
    path = tmp_path / "new" / "odd ?#% name.sqlite3"

    def work(_):
        engine = sql.engine_for(path)
        sql.create_tables(engine, TABLES)
        for _ in range(20):
            increment(engine)
        return engine

    with ThreadPoolExecutor(6) as pool:
        engines = list(pool.map(work, range(6)))
    assert highest(engines[0]) == 120
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_an_engine_that_is_dropped_closes_its_files(tmp_path):
    for _ in range(3):
        engine = sql.engine_for(tmp_path / "db")
        sql.create_tables(engine, TABLES)
        increment(engine)
    del engine
    gc.collect()
    assert not [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]
    assert highest(sql.engine_for(tmp_path / "db")) == 3


def test_a_transaction_that_raises_leaves_nothing(tmp_path):
    engine = sql.engine_for(tmp_path / "db")
    sql.create_tables(engine, TABLES)
    with pytest.raises(KeyError), sql.writing(engine) as db:
        db.execute(COUNTER.insert().values(n=1))
        raise KeyError
    assert highest(engine) is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_commits_when_its_parent_closes_the_file(tmp_path):
    engine = sql.engine_for(tmp_path / "db")
    sql.create_tables(engine, TABLES)
    increment(engine)
    (wrote, has_written), (closed, has_closed) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            increment(engine)
            os.write(has_written, b".")
            os.read(closed, 1)
            increment(engine)
        finally:
            os._exit(0)
    os.read(wrote, 1)
    increment(engine)
    engine.dispose()
    os.write(has_closed, b".")
    os.waitpid(child, 0)
    assert highest(engine) == 4


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@h/d", "sqlite:///secret", Path("postgresql://u:secret@h/d")]
)
def test_any_other_url_is_refused_without_showing_it(url):
    with pytest.raises(InputError, match="postgresql://USER") as caught:
        sql.engine_for(url)
    assert "secret" not in str(caught.value)


def test_a_file_that_cannot_be_used_is_a_storage_error(tmp_path):
    (tmp_path / "text").write_text("not a database" * 100)
    for path in (tmp_path / "text", tmp_path / "text" / "below"):
        with pytest.raises(StorageError, match="Cannot use the database"):
            sql.create_tables(sql.engine_for(path), TABLES)
