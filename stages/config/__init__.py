"""From keys that a user gives to each stage's typed settings and inputs."""
