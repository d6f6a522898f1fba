"""The report's charts. matplotlib is imported only when one is drawn."""
