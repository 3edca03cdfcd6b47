"""How flags cut the layers into pipeline stages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.layout import Layout
from megatron.config.notices import notices
from megatron.errors import UserError
from megatron.planner.report import describe
from tests.config.jobs import job, refusal

PP, LAYOUT = "--pipeline-model-parallel-size", "--pipeline-model-parallel-layout"
EMBEDDING, LOSS = "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"
SIZE, CHUNKS = "--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"
FIRST = "--decoder-first-pipeline-num-layers"
MTP = "--position-embedding-type rope --mtp-num-layers 1"


@pytest.mark.parametrize(
    ("ranks", "flags", "counts"),
    [
        (8, f"--num-layers 94 {SIZE} 3 {EMBEDDING} {LOSS}", [2, *[3] * 30, 2]),
        (8, f"--num-layers 126 {EMBEDDING} {LOSS}", [15, *[16] * 6, 15]),
        (2, f"--num-layers 6 {SIZE} 1 {EMBEDDING} {LOSS}", [0, *[1] * 6, 0]),
        (2, f"--num-layers 7 {CHUNKS} 2 {EMBEDDING}", [1, 2, 2, 2]),
        (5, LOSS, [1, 1, 1, 1, 0]),
        (3, f"--num-layers 7 {FIRST} 2 {EMBEDDING} {LOSS}", [2, 3, 2]),
        (1, f"{EMBEDDING} {LOSS}", [4]),
        (16, f"--num-layers 61 {MTP} {LAYOUT} 'Et*3|(tt|)*29,m|L'", [3, *[2] * 29, 0, 0]),
        (2, f"""{LAYOUT} '"E(|t*2)*2|L"\r'""", [0, 2, 2, 0]),
        (2, f"{LAYOUT} 'e t | | ((t)*3)*1 | l'", [1, 0, 3, 0]),
        (1, f"{LAYOUT} Et*4L", [4]),
    ],
)
def test_the_stages_have_these_layers(ranks, flags, counts):
    layout = Layout.of(job(f"{PP} {ranks} {flags}", ranks), ranks)
    assert [len(stage) for stage in layout.stage_layers()] == counts and layout.chunks * ranks == len(counts)
    assert [layer for stage in layout.stage_layers() for layer in stage] == list(range(sum(counts)))


@pytest.mark.parametrize(
    ("ranks", "layout", "reason"),
    [
        (2, "Ett|txL", "stray 'x'"),
        (2, "'Ett)|ttL'", "stray ')'"),
        (2, "'E(tt|*2L'", "leaves a bracket open"),
        (2, "'*2Ett|ttL'", "stray '*2'"),
        (2, "Et*|tttL", "stray '*'"),
        (2, "'E((t*999999999)*999999999)*999999999|L'", "more than 30,000"),
        (2, "tt|ttL", "must start with E"),
        (2, "'|EttttL'", "must start with E"),
        (2, "EttttL|", "end with L"),
        (2, f"Etm|tttL {MTP}", "then any m"),
        (2, "Ett|tL", "has 3 t, but --num-layers is 4"),
        (2, "Ett|ttmL", "has 1 m, but --mtp-num-layers is 0"),
        (2, f"Ett|ttL {MTP}", "has 0 m, but --mtp-num-layers is 1"),
        (2, f"Ett|ttL {CHUNKS} 2 {LOSS}", f"drop {CHUNKS} 2 and {LOSS}."),
        (2, "Et|t|ttL", f"has 3 stages, which {PP} 2 cannot share out"),
        (4, "Et|tttL", f"fit 4 ranks: {PP} 2"),
        (1, "Ett|ttL", "give 2 or more, or drop it"),
        (3, "Ett||ttL", "leaves pipeline rank 1 with nothing to compute; move"),
        (3, f"Etttt|m|L {MTP}", "since m runs on the last stage"),
    ],
)
def test_a_bad_layout_gets_one_message(ranks, layout, reason):
    message = refusal(f"{PP} {ranks} {LAYOUT} {layout}", ranks)
    assert reason in message and message.count(LAYOUT) == 1


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"ttt|||()m,*", "*2", "*0", "(t|)*2"]), max_size=8), st.integers(1, 3))
def test_any_layout_is_refused_or_planned(terms, ranks):
    flags = f"{PP} {ranks} {LAYOUT} 'E{''.join(terms)}L' --num-layers 2 --padded-vocab-size 128"
    try:
        config = job(flags, ranks)
    except UserError as error:
        assert str(error).count(LAYOUT) == 1
    else:
        assert "peak" in describe(config, ranks)


def test_start_up_says_what_does_not_go_as_written():
    assert f"{EMBEDDING} (no pipeline)" in notices(job(EMBEDDING))[0]
    assert f"{EMBEDDING} ({FIRST} is given)." in notices(job(f"{PP} 2 {FIRST} 1 {EMBEDDING} {LOSS}", 2))[0]
    assert "runs on the last stage" in notices(job(f"{PP} 2 {MTP} {LAYOUT} Ett|tt|m|L", 2))[0]
    assert notices(job(f"{PP} 2 {MTP} {LAYOUT} Ett|ttmL", 2)) == ()
