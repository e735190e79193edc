import copy
import pickle

import pytest

from evenfeed import ConfigError, EvenfeedWarning, Loader, StateError
from tests.support import flat, lists, take, updates


def make(length=20, batch_size=4, **options):
    return Loader(range(length), batch_size, shuffle=True, **options)


def epoch(number, length=20):
    loader = make(length)
    loader.set_epoch(number)
    return lists(loader)


def restored(updates, **options):
    source, loader = make(**options), make(**options)
    source.seek(updates)
    loader.load_state_dict(source.state_dict())
    return loader


def test_the_epoch_rolls_over_with_the_last_batch():
    loader = make()
    batches = iter(loader)
    take(batches, 4)
    assert (loader.epoch, loader.index) == (0, 4)
    next(batches)
    assert (loader.epoch, loader.index) == (1, 0)
    assert lists(loader) == epoch(1)


def test_steps_and_forever_cross_epochs():
    assert lists(take(make().forever(), 12)) == epoch(0) + epoch(1) + epoch(2)[:2]
    steps = [step for _, step in make().steps(epochs=2)]
    assert [(s.epoch, s.index, s.update) for s in steps[4:6]] == [(0, 4, 4), (1, 0, 5)]
    assert [s.is_last for s in steps] == [False] * 4 + [True] + [False] * 4 + [True]
    assert list(make().steps(epochs=0)) == []
    assert len(make().steps(epochs=2)) == 10


def test_enumerate_counts_right_after_a_resume():
    loader = restored(7)
    assert [(i, loader.step.index) for i, _ in enumerate(loader, loader.index)] == [
        (2, 2),
        (3, 3),
        (4, 4),
    ]


def test_a_state_between_micro_batches_points_to_the_start_of_the_update():
    loader, fresh = make(24, 2, micro_batches=3), make(24, 2, micro_batches=3)
    steps = [step for _, step in take(loader.steps(), 5)]
    assert [step.ends_update for step in steps] == [False, False, True, False, False]
    fresh.load_state_dict(loader.state_dict())
    assert (loader.index, fresh.index) == (5, 3)


def test_a_state_after_a_step_ignores_what_was_read_ahead():
    loader = make()
    steps = [step for _, step in loader.steps(epochs=2)]
    for step in steps:
        assert loader.state_dict(after=step) == restored(step.update + 1).state_dict()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_peek_changes_nothing(num_workers):
    loader = make(num_workers=num_workers)
    assert loader.peek().tolist() == epoch(0)[0]
    assert (loader.step, loader.state_dict()) == (None, make().state_dict())
    batches = iter(loader)
    first = lists(take(batches, 2))
    assert loader.peek().tolist() == epoch(0)[2]
    assert first + lists(batches) == epoch(0)


def test_an_iterator_does_nothing_until_its_first_batch():
    loader = make()
    running = iter(loader)
    next(running)
    iter(loader)
    assert next(running).tolist() == epoch(0)[1]


@pytest.mark.parametrize(
    ("move", "number", "first"),
    [
        (lambda loader: next(iter(loader)), 0, 2),
        (lambda loader: list(loader), 0, 2),
        (lambda loader: loader.set_epoch(3), 3, 0),
        (lambda loader: loader.seek(1), 0, 1),
        (lambda loader: loader.seek(13), 2, 3),
        (lambda loader: loader.load_state_dict(restored(6).state_dict()), 1, 1),
    ],
)
def test_a_loop_follows_a_move_and_outlasts_other_passes(move, number, first):
    loader = make()
    loop = iter(loader)
    take(loop, 2)
    move(loader)
    assert lists(loop) == epoch(number)[first:]
    assert (loader.epoch, loader.index) == (number + 1, 0)


def test_a_loop_can_go_back_at_its_last_batch():
    loader = make()
    updates = []
    for _, step in loader.steps(epochs=2):
        updates.append(step.update)
        if len(updates) == 10:
            loader.seek(3)
    assert updates == [*range(10), *range(3, 10)]


@pytest.mark.parametrize("taken", [1, 2])
def test_the_spelling_of_a_loop_does_not_change_the_state(taken):
    def under_for(loader):
        for number, _ in enumerate(loader, 1):
            if number == taken:
                list(loader)
                return loader.state_dict()
        return None

    def under_next(loader):
        batches = iter(loader)
        take(batches, taken)
        list(loader)
        return loader.state_dict()

    assert under_for(make()) == under_next(make()) == restored({1: 5, 2: 2}[taken]).state_dict()


def test_two_iterators_side_by_side_have_two_orders():
    loader = make()
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [lists(first), lists(second)] == [epoch(0), epoch(1)]


@pytest.mark.parametrize("length", [4, 20])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_look_at_one_batch_is_undone(length, sets_epoch):
    loader = make(length)
    next(iter(loader))
    next(iter(loader))
    if sets_epoch:
        loader.set_epoch(0)
    assert lists(loader) == epoch(0, length)


def test_a_look_at_the_last_batch_of_a_resumed_epoch_is_undone():
    loader = restored(4)
    next(iter(loader))
    assert lists(loader) == epoch(0)[4:]


def test_epochs_of_one_batch_advance():
    expected = [epoch(e, 4) for e in range(3)]
    loader = make(4)
    assert [lists(loader) for _ in range(3)] == expected
    loader, seen = make(4), []
    for number in range(3):  # as a trainer that never exhausts its iterator
        loader.set_epoch(number)
        seen.append(lists(take(loader, 1)))
    assert seen == expected


def test_a_pass_left_later_ends_its_epoch_when_the_next_starts():
    loader = make()
    take(loader, 2)
    assert (loader.epoch, loader.index) == (0, 2)
    assert lists(loader) == epoch(1)


def test_leaving_a_pass_on_several_ranks_warns_once():
    loader = make(80, rank=0, world_size=2)
    take(loader, 2)
    with pytest.warns(EvenfeedWarning, match="All ranks must do the same"):
        take(loader, 2)
    take(loader, 2)
    assert loader.epoch == 2


def test_setting_the_current_epoch_keeps_the_position():
    loader = restored(7)
    loader.set_epoch(1)
    batches = iter(loader)
    assert lists(take(batches, 2)) == epoch(1)[2:4]
    loader.set_epoch(1)
    assert lists(batches) == epoch(1)[4:]


def test_a_validation_after_a_cut_short_one_is_whole_even_if_the_epoch_is_set():
    loader = Loader(range(20), 4)
    for count in (2, 5):  # Lightning's sanity check, then its first validation
        loader.set_epoch(0)
        assert flat(lists(take(loader, count))) == list(range(4 * count))


def test_a_short_look_between_set_epochs_takes_nothing_from_them():
    loader = make()
    for number in range(3):
        loader.set_epoch(number)
        assert lists(loader) == epoch(number)
        take(loader, 3)


def test_drawing_batches_from_ever_new_iterators_warns():
    loader = make()
    for _ in range(4):
        next(iter(loader))
    with pytest.warns(EvenfeedWarning, match="forever"):
        next(iter(loader))


def test_a_set_epoch_that_changes_the_length_is_refused():
    class Grows(list):
        def set_epoch(self, epoch):
            self.extend([0] * epoch)

    with pytest.raises(ConfigError, match=r"set_epoch\(1\) changed its length from 4 to 5"):
        list(Loader(Grows(range(4)), 2).steps(2))


@pytest.mark.parametrize("looks", [False, True])
def test_throwing_a_restored_position_away_warns(looks):
    loader = restored(7)
    if looks:
        next(iter(loader))
    with pytest.warns(EvenfeedWarning, match=r"range\(loader.epoch, epochs\)") as caught:
        loader.set_epoch(0)
    assert caught[0].filename == __file__
    assert lists(loader) == epoch(0)


def test_seek_and_ids_at_agree_with_iteration():
    loader = make(22, 2, rank=1, world_size=3)
    expected = updates([make(22, 6)], epochs=3)
    assert [loader.ids_at(update).tolist() for update in range(12)] == expected
    loader.seek(9)
    assert (loader.epoch, loader.index) == (2, 1)
    assert loader.peek().tolist() == expected[9][2:4]


def test_a_resized_epoch_ends_where_epochs_end_and_can_be_repeated_whole():
    loader = make(20, 3)
    loader.load_state_dict(restored(2).state_dict(), resize=True)
    steps = [step for _, step in loader.steps()]
    assert [(s.index, s.update) for s in steps] == [(3, 2), (4, 3), (5, 4), (6, 5)]
    assert steps[-1].is_last
    with pytest.raises(ConfigError, match="before update 2"):
        loader.ids_at(1)
    loader.set_epoch(0)
    assert flat(lists(loader)) == flat(epoch(0))


def test_a_resize_that_leaves_only_a_dropped_tail_goes_to_the_next_epoch():
    loader = make(20, 8, last_batch="drop")
    loader.load_state_dict(restored(4).state_dict(), resize=True)
    assert (loader.epoch, loader.index) == (1, 0)


def test_a_dataset_may_grow_between_epochs_but_not_within_one():
    data = list(range(8))
    loader = Loader(data, 2, num_workers=1)
    list(loader)
    data += [8, 9]
    assert len(loader) == 5
    assert [(batch.tolist(), step.update) for batch, step in loader.steps()][-1] == ([8, 9], 8)
    loader.seek(10)
    data.pop()
    with pytest.raises(StateError, match="from 10 to 9"):
        next(iter(loader))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_running_loader_can_be_copied(clone):
    loader = restored(2, num_workers=1)
    loader.peek()
    assert lists(clone(loader)) == lists(loader) == epoch(0)[2:]
