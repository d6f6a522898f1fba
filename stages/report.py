"""Write tables and an HTML page for every evaluation in the cache. Given settings, first make that evaluation."""

from stages.cli.report import FLAGS, report_on_results
from stages.cli.stage import main

if __name__ == "__main__":
    main("report", __doc__, report_on_results, FLAGS)
