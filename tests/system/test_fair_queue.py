from hypothesis import given, settings
from hypothesis import strategies as st

from twinlens.system.fair_queue import FairQueue


def test_groups_take_turns_and_so_do_their_members():
    queue = FairQueue()
    for item in ["a1", "a1", "a1", "a2", "b1", "b1"]:
        queue.push(tuple(item), item)
    assert [queue.pop() for _ in range(6)] == ["a1", "b1", "a2", "b1", "a1", "a1"]


def test_one_who_arrives_during_anothers_turn_is_next():
    queue = FairQueue()
    for _ in range(3):
        queue.push(("many",), "many")
    queue.pop()
    queue.push(("one",), "one")
    assert queue.pop() == "one"


def test_several_are_taken_only_from_one_caller_and_while_they_can_join():
    queue = FairQueue()
    for item in ["a1", "b1", "a1", "a1", "a1", "a0", "a1", "b1"]:
        queue.push((item[0],), item)
    turns = [queue.pop_several(3, lambda item: item[1] == "1") for _ in range(5)]
    assert (turns, len(queue)) == ([["a1"] * 3, ["b1"] * 2, ["a1"], ["a0"], ["a1"]], 0)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.tuples(st.integers(0, 2), st.integers(0, 2))))
def test_every_item_comes_out_once_and_each_callers_in_order(steps):
    queue, popped = FairQueue(), []
    pushed = [(caller, number) for number, caller in enumerate(steps) if caller]
    for number, caller in enumerate([*steps, *[None] * len(steps)]):
        if caller:
            queue.push(caller, (caller, number))
        elif queue:
            popped.append(queue.peek())
            assert queue.pop() == popped[-1]
    assert sorted(popped, key=lambda item: item[0]) == sorted(pushed)
