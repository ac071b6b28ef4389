"""Lists as messages shorten them."""

from quantkit.lists import first_few, first_names


def test_only_a_list_that_is_too_long_counts_the_rest():
    assert first_few([], 2) == ""
    assert first_few("ab", 2) == "a, b"
    assert first_few("abc", 2) == "a, b and 1 more"
    assert first_few("abc", 2, "; ") == "a; b; and 1 more"
    assert first_names("a" * 1001, 1) == "'a' and 1,000 more"
