version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  # Google's API guide, which this API follows, answers with the resource itself or with Empty, and
  # gives a service no suffix.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
