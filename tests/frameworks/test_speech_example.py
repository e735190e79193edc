import re

from examples import speech_by_duration


def test_the_speech_example_learns_from_both_languages_within_its_budget(capsys):
    speech_by_duration.main()
    output = capsys.readouterr().out
    steps = re.findall(r"(\d+) clips of up to (\S+) s: loss (\S+)", output)
    assert all(int(clips) * (float(seconds) - 0.005) <= 5 for clips, seconds, _ in steps)
    assert float(steps[-1][2]) < float(steps[0][2]) / 3
    assert output.endswith("Clips by language: {'en': 420, 'sw': 180}\n")
