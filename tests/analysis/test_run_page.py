"""The page that every run ends with, and the charts on it."""

import html
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from fake_results import constraint, write_metrics, write_run
from PIL import Image
from scipy import stats
from small_runs import ROOT, python

from upswing.analysis.charts import BLUE, Chart, Line
from upswing.analysis.returns import score_interval
from upswing.analysis.run_report import write_run_report


def sections(folder):
    """The page's parts by heading, as their text and their charts' titles."""
    write_run_report(folder, folder)
    parts = [
        "",
        *re.split("<h2>(.*)</h2>", (folder / "report.html").read_text(encoding="utf-8").partition("<body>")[2]),
    ]
    assert "<b>" not in "".join(parts)
    return {
        html.unescape(heading): (
            " ".join(html.unescape(re.sub("<svg.*?</svg>|<[^>]*>", " ", part)).split()),
            list(map(html.unescape, re.findall("<title>(.*?)</title>", part))),
        )
        for heading, part in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.mark.parametrize("groups", [[""], ["/red", "/blue"]], ids=["one agent", "team"])
def test_info_fields_and_own_metrics_are_plotted(groups, tmp_path):
    def plotted(own):
        names = [*documented, *(name + group for name in [*documented, "gamma", *own] for group in groups)]
        write_metrics(tmp_path, dict.fromkeys([*names, "info/<b>", "final_info/<b>", "final_info/won"], [1] * 4))
        return sections(tmp_path)

    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8"), re.MULTILINE)
    documented, own = re.findall(r"`(\w+)`", " ".join(rows)), [r"$\frac$", "aux/loss", "temperature"]
    write_run(tmp_path, 1.0, gamma="linear:0.9:0.99", temperature=1.0)
    assert "Your own metrics" not in plotted([])
    page = plotted(own)
    assert page["Your own metrics"][1] == [name + group for name in own for group in groups]
    assert page["The env's info"][1] == ["<b>", "won"]


@pytest.mark.parametrize(("first", "is_drawn"), [(-1000, True), (-10, False)])
def test_a_curve_that_its_start_flattens_is_drawn_again_in_its_later_range(first, is_drawn, tmp_path):
    write_run(tmp_path, 1.0)
    write_metrics(tmp_path, {"episode_return": [first, first / 2, -3, -1]})
    assert ("return, in its later range" in sections(tmp_path)["Diagnostics"][1]) == is_drawn


def test_the_score_comes_with_its_interval(tmp_path):
    write_run(tmp_path, 2.0, {"returns": [1, 2, 3]})
    # 2 ± 4.303/√3
    assert "scores 2 (95% interval −0.484 to 4.48)" in sections(tmp_path)[""][0]
    for count in (2, 3, 5, 20, 100, 100_000):
        returns = np.random.default_rng(count).normal(size=count)
        assert score_interval(returns) == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval(), rel=1e-4)
    assert score_interval([1.0]) is None


def test_each_constraint_has_its_verdict_its_cost_and_its_multiplier(tmp_path):
    results = [
        constraint(0.005, 0.01, "share(x > 3)", margin=0.002, constraint="share(x > 3) <= 1%", price=4000),
        constraint(10.5, 10, "mean(<b>)", ">=", price=3),
        constraint(2, price=0),
        constraint(9, 5, "sum(wear)", price=1e6),
    ]
    write_run(tmp_path, 1.0, {"constraints": results})
    kinds = {"constraint": [None, 1, None, 2], "training_constraint": [4, 3, 2, 1], "multiplier": [0, 1, 2, 1]}
    write_metrics(tmp_path, {f"{kind}/share(x > 3)": values for kind, values in kinds.items()})
    page = sections(tmp_path)
    text, charts = page["Constraints"]
    assert charts == ["share(x > 3), in %", "multiplier of share(x > 3)"] and "Your own metrics" not in page
    assert "share(x > 3) <= 1% 0.5% 0.3% to 0.7% 100 met mean(<b>) >= 10 10.5 9.5 to 11.5 100 unclear" in text
    assert "<= 1% a little would raise the return by about 40 for each percentage point." in text
    assert ">= 10 a little would raise the return by about 3 for each unit." in text
    assert "sum(cost) <= 25 does not hold the policy back" in text and "Loosening sum(wear)" not in text
    assert "estimate from its multiplier" in text and "are not penalty_weight" in text
    assert "The policy breaks sum(wear) <= 5: its value is 9." in page[""][0]


def test_the_page_needs_neither_matplotlib_nor_scipy(tmp_path):
    write_run(tmp_path, 1.0)
    code = "import pathlib, sys; from upswing.analysis.run_report import write_run_report as write; "
    code += "write(*[pathlib.Path(sys.argv[1])] * 2); print({'matplotlib', 'scipy'} & set(sys.modules))"
    assert python(code, tmp_path).stdout == "set()\n"
    assert Image.open(io.BytesIO((tmp_path / "curve.png").read_bytes())).size == (960, 510)


def test_a_chart_read_against_its_labels_gives_its_values_back():
    rng = np.random.default_rng(0)
    for _ in range(50):
        scale, rows = 10 ** rng.uniform(-9, 12), rng.choice([2, 30, 3000])
        values = scale * (rng.choice([0, 1000]) + rng.normal(size=rows))
        svg = ElementTree.fromstring(Chart("", np.arange(1.0, rows + 1), [Line(values)]).svg())
        labels = [text for text in svg.iter("text") if text.get("text-anchor") == "end"]
        levels = [float(x.text.replace("−", "-").replace("k", "e3").replace("M", "e6")) for x in labels]
        line = next(path for path in svg.iter("path") if path.get("stroke") == BLUE)
        heights = [float(point.split(",")[1]) for point in line.get("d").split()]
        read = np.polyval(np.polyfit([float(x.get("y")) - 4 for x in labels], levels, 1), heights)
        expected = [values[0], values[-1], values.min(), values.max()]
        assert [read[0], read[-1], read.min(), read.max()] == pytest.approx(expected, abs=np.ptp(values) / 30)


@pytest.mark.parametrize("values", [[], [np.nan], [0], [7, 7], [1e308, -1e308], [5e-324, 0], [np.inf, 1]])
def test_any_column_can_be_drawn(values):
    chart = Chart("a\nb", np.arange(float(len(values))), [Line(np.array(values, float))], size=(200, 150))
    assert "nan" not in chart.svg() and chart.png()
