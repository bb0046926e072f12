"""`halfstep train`: start or resume one run."""

from halfstep.config.hydra_job import HydraJob
from halfstep.training.model_choice import model_name
from halfstep.training.run import run_training


def train(job: HydraJob) -> int:
    return job.run(run_training, model_name).exit_status
