# From the repository's root:
#   docker build --file integration/Dockerfile --tag moe-plugin .
#   docker run --rm --gpus all --ipc host moe-plugin
ARG BASE=nvcr.io/nvidia/pytorch:26.06-py3
FROM ${BASE}

ARG MEGATRON=megatron-core==0.21.0
WORKDIR /opt/moe-plugin
COPY . .
# The image's own PyTorch, Triton and Transformer Engine belong together, so pip may not replace them.
RUN python -m pip list --format=freeze | grep -iE '^(torch|triton|transformer.engine)==' > /tmp/keep.txt \
    && python -m pip install --no-cache-dir --constraint /tmp/keep.txt "${MEGATRON}" --editable '.[test]'

ENTRYPOINT ["integration/run.sh"]
