"""MLflow. No other package imports it, and this one does so in processes of its own."""
