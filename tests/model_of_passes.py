"""Where a loader is after any use, by the manual's rules. A place is `(epoch, index)`."""

BATCHES = 4  # in an epoch
MOST_REPEATED_LOOKS = 3


class Pass:
    def __init__(self, made_during=None, is_endless=False):
        self.made_during, self.is_endless = made_during, is_endless
        self.began = self.place = self.outer = None
        self.given = self.nested_passes = self.sat_out = 0
        self.is_open = self.is_gone = self.has_run_out = self.has_stopped = self.repeats = False

    def is_look(self):
        return self.is_open and self.given == 1

    def can_go_on(self):
        return not (self.is_gone or self.has_run_out)

    def is_running(self):
        return self.given > 1 and self.can_go_on()


class Model:
    def __init__(self):
        self.latest = Pass()
        self.latest.place = (0, 0)
        self.repeated_looks = 0

    def start_of_next_pass(self):
        last = self.latest
        epoch, index = last.place
        if last.is_look() and self.repeated_looks < MOST_REPEATED_LOOKS:
            return last.began
        if not last.is_open or index == 0:
            return last.place
        return max(last.began, (epoch, 0)) if last.repeats else (epoch + 1, 0)

    def start_of_copy(self):
        return self.latest.place if self.latest.is_running() else self.start_of_next_pass()

    def begin(self, own):
        last = self.latest
        # In `zip(loader, loader)`, the first iterator's one batch is no look.
        is_beside = last is not own.made_during and last.is_open and last.can_go_on()
        if last.is_running() or is_beside:
            last.nested_passes += 1
            own.outer = last
            own.began = (last.place[0] + (0 if last.repeats else last.nested_passes), 0)
        else:
            own.outer = last.outer
            own.began = self.start_of_next_pass()
            self.repeated_looks = self.repeated_looks + 1 if last.is_look() else 0
        own.place = own.began

    def next(self, own):
        """Return the place of the batch that this pass gives, or None if it has ended."""
        if own.place is None:
            self.begin(own)
        if own.has_run_out:
            own.has_stopped, own.is_open = True, False
            return None
        epoch, index = own.place
        own.place = divmod(epoch * BATCHES + index + 1, BATCHES)
        own.has_run_out = own.place[0] > epoch and not own.is_endless
        own.given += 1
        own.is_open, own.repeats, own.sat_out = True, False, 0
        self.latest = own
        self.return_to_outer()
        return epoch, index

    def return_to_outer(self):
        while self.latest.outer and not self.latest.can_go_on():
            outer, self.latest.outer = self.latest.outer, None
            outer.sat_out += not self.latest.is_look()
            if outer.can_go_on() and outer.sat_out < 2:
                self.latest = outer

    def move(self, place):
        last = self.latest
        last.began = last.place = place
        last.given, last.is_open, last.has_stopped = 0, False, last.has_run_out

    def seek(self, place):
        """A loop that is at its last batch goes on if it is taken back."""
        if place[0] < self.latest.place[0] and not self.latest.has_stopped:
            self.latest.has_run_out = False
        self.move(place)

    def set_epoch(self, epoch):
        last = self.latest
        if last.is_look() and last.began[0] == epoch:
            self.repeated_looks = 0
            if epoch != last.place[0]:
                self.move(last.began)
        elif epoch != last.place[0]:
            self.move((epoch, 0))
        elif last.is_look():
            last.is_open = False  # That batch ended the epoch before, and the script has moved on.
        else:
            last.repeats = True
