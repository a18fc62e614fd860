"""Plans a job on paper: the job's own code runs on the meta device, and a model of a GPU prices each operator."""
