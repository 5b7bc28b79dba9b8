"""MLflow integration: the client, experiments, runs, artifacts and saved views."""
