"""An imaginary site. Its users write ``make_cluster("mysite", cores=4)``."""
