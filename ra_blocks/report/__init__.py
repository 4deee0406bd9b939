"""From results and the records of runs, evaluations and searches to tables, figures and one page.

`results` reads everything into one tidy table, `names` applies the user's names and choices to it, and
`study` views it one protocol at a time. Tables come from `study_tables` and `paper`, and figures from
`figures`, which calls the `painters`. `wording` has their captions' phrases. `sections` orders them, and
`writing` writes the folder.
"""

from ra_blocks.report.comparison import Comparison, compare
from ra_blocks.report.significance import WDRange, best_wd_range
from ra_blocks.report.writing import Report, paper_table, report_figures, write_report

__all__ = [
    "Comparison",
    "Report",
    "WDRange",
    "best_wd_range",
    "compare",
    "paper_table",
    "report_figures",
    "write_report",
]
