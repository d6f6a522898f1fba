"""What the stages plan their steps with: the record of a stage, the graph, and the models and datasets of a request."""
