from bench.soak import SLACK_BYTES, soak


def test_a_short_soak_answers_every_request_and_frees_every_page_in_flat_memory():
    results = soak(requests=100, batch=8, max_length=128, page_size=8, layers=1)
    assert (results["answered_right"], results["pages_in_use"], results["lost_pages"]) == (100, 0, 0)
    assert results["the_same_alone"] == results["replayed"] > 0
    for event in "preemptions", "evictions", "cached_tokens", "cancelled", "later_turns", "accepted_drafts":
        assert results[event] > 0, event
    assert results["growth_bytes"]["device"] <= SLACK_BYTES["device"]
