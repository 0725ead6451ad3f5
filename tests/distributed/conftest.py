from tests.support.training_fixtures import tiny_model, wandb_directories

__all__ = ["tiny_model", "wandb_directories"]
