"""The torch.compile backend: Dynamo, the pipeline, dispatch, reports and dumps."""
