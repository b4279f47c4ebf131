import pytest


@pytest.fixture(autouse=True)
def plots(tmp_path, monkeypatch):
    """Works in a temporary directory, and collects the report's plots instead of drawing them."""
    collected = []

    def collect_plot(plot):
        collected.append(plot)
        return {"png": b"", "pdf": b""}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("benchmark.report.draw_plot", collect_plot)
    return collected
