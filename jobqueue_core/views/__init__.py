"""The tables of pools and jobs: as plain values, as text, in a notebook and on the dashboard."""
