"""Every limit on a request. docs/reference/limits.md states them, and a test keeps the two in step."""

# One request
BODY_BYTES = 16 * 2**20
ADMIN_BODY_BYTES = 2**16
BUCKET_BODY_BYTES = 2**21  # of /update_weights_from_distributed, which names about 20,000 tensors in that
RID_CHARACTERS = 256
NESTING = 64
JSON_CONTAINERS = 2**17
JSON_STRINGS = 2**17
JSON_VALUES = 2**18
JSON_VALUES_WITH_TOKEN_IDS = 2**21
JSON_NUMBER_CHARACTERS = 2**19  # not counting numbers that could be token ids
MESSAGES = 2**14
TEMPLATE_SECONDS = 10  # of processor time, so that load does not decide
TEXT_CHARACTERS = 2**22
TEXT_TOKENS = 2**21
BATCH_TOKENS = 2**23
DECODED_BYTES = 2**24
N = 128
CHOICES = 2048  # prompts in a batch, times n
LOGPROBS = 64
PROMPT_LOGPROBS = 2**22  # tokens and alternatives, times n
STOP_STRINGS = 1024
STOP_CHARACTERS = 1024
TOKEN_LIST = 4096  # entries of logit_bias or of stop_token_ids
TOOLS = 512
GRAMMAR_BYTES = 2**18
SCHEMA_SECONDS = 10  # of processor time, for all the schemas of a request
CACHE_SALT_CHARACTERS = 1024
UNREAD = 2**16  # tokens and alternatives that wait for one reader

# All requests together
BODY_BUDGET = 64 * 2**20
PROMPT_BUDGET = 512 * 2**20
REPLY_BUDGET = 512 * 2**20
WAITING_BODIES = 256
WAITING_SECONDS = 60
PREPARING = 1024  # requests that wait to be parsed and tokenized

# Connections
CONNECTIONS = 2**14
HEAD_BYTES = 2**16
HEADERS = 256
PIPELINED = 64
SENDING_SECONDS = 30  # in which a client must finish its request, or send SENDING_BYTES more of it
SENDING_BYTES = 2**16
UPLOAD_SECONDS = 300  # for a whole body, however steadily it comes
READING_SECONDS = 120
GRPC_RECEIVING = 8  # messages that arrive at once
GRPC_TURN_SECONDS = 2  # for one of them, while other calls wait
GRPC_WAITING_SECONDS = 30
