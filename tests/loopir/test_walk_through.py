import re

import scanengine as se
from tests.manual import blocks_of


def test_the_walk_through_in_the_manual_is_the_real_dump(tmp_path):
    blocks = {block.language: block.source for block in blocks_of("docs/architecture.md")}
    with se.config.change(dump_dir=tmp_path):
        exec(compile(blocks["python"], "example.py", "exec"), {})
    dumped = "".join(path.read_text() for path in sorted(tmp_path.glob("*/*")))
    without_lines = re.sub(r" +(# example\.py:\d+|\(example\.py:\d+\))", "", dumped)
    for stage in ("graph", "kernels", "loops", "c"):
        assert blocks[stage] in without_lines
