import pytest

from lmc.inference.grading import exact_match, vqa_form, vqa_megatron, vqa_official, word_error_rate


@pytest.mark.parametrize(
    ("agreeing", "official", "megatron"), [(0, 0, 0), (1, 30, 100 / 3), (2, 60, 200 / 3), (3, 90, 100), (4, 100, 100)]
)
def test_the_two_vqa_scores_differ_as_published(agreeing, official, megatron):
    graded = [("The Cat.", ["cat"] * agreeing + ["dog"] * (10 - agreeing))]
    assert (vqa_official(graded), vqa_megatron(graded)) == pytest.approx((official, megatron))


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("Coca-Cola", "coca cola"),
        ("a-b - c", "ab c"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("3.5 in. at 10:30, 50%", "3.5 in at 10:30 50%"),
        ("." * 40 + "x", "x"),
        ("None of the Ten, an eleven", "0 of 10 eleven"),
        ("dont oclock yall couldnt've shed've", "don't o'clock y'all couldn't've she'd've"),
        ("its were well shed im ive somebody'd", "its were well shed im ive somebodyd"),
    ],
)
def test_answers_are_normalised_as_in_the_vqa_benchmark(text, form):
    assert vqa_form(text) == form


def test_only_textvqas_own_scorer_joins_words_at_a_comma():
    graded = [("x,y", ["xy"] * 10)]
    assert (vqa_official(graded), vqa_megatron(graded)) == (100, 0)


def test_exact_match_forgives_only_case_spacing_and_a_full_stop():
    assert exact_match([(" Two  cats. ", ["no", "two cats"])]) == 100
    assert exact_match([("2 cats", ["two cats"]), ("-1", ["1"]), ("", ["x"]), ("x", ["x"])]) == 25


def test_word_errors_are_pooled_over_all_the_words():
    graded = [("The cat, sat!", ["the cat sat on it"]), ("b x c d", ["a b c"]), ("'dont'", ["don’t"]), ("'a'", ["a"])]
    assert word_error_rate(graded) == pytest.approx(100 * (2 + 3 + 1) / 10)
    assert word_error_rate([("a b c", ["a"])]) == 200
