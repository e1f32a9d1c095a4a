"""What joins the two processes: a probe's spec goes down, and events come up."""
