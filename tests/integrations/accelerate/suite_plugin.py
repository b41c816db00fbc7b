"""A pytest plugin under which other libraries' tests run with every possible call taken."""

import layoutbridge as lb

session = lb.accelerate(report=True, everything=True)


def pytest_sessionstart():
    session.start()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{session.report.taken} calls taken")
