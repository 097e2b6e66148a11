#include "base/secrets.hpp"

#include "support.hpp"

namespace stepscope::test {
namespace {

using Words = std::vector<std::string>;

TEST(Secrets, AreKnownByName) {
  for (const char* name :
       {"token", "hub_token", "HF_TOKEN", "--push-to-hub-token", "use_auth_token", "apiKey",
        "APIKEY", "WANDB_API_KEY", "aws_secret_access_key", "db.password", "PGPASSWORD",
        "client_secret", "Authorization", "credentials", "connection_string"}) {
    EXPECT_TRUE(is_secret_name(name)) << name;
  }
  for (const char* name :
       {"max_tokens", "eos_token", "pad_token_id", "tokenizer", "key", "num_key_value_heads",
        "metric_key", "author", "cost_per_token", "forward_pass", "secretary", ""}) {
    EXPECT_FALSE(is_secret_name(name)) << name;
  }
}

TEST(Secrets, AreTakenOutOfText) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"https://me:pw@example.com/a@b", "https://[redacted]@example.com/a@b"},
      {"postgresql+psycopg://me:p/w@db:5432/x", "postgresql+psycopg://[redacted]@db:5432/x"},
      {"https://example.com/?a=1&token=abc&sig=def&b=2",
       "https://example.com/?a=1&token=[redacted]&sig=[redacted]&b=2"},
      {"https://example.com/?X-Amz-Signature=abc",
       "https://example.com/?X-Amz-Signature=[redacted]"},
      {R"({"hub_token": "a b", "lr": 1})", R"({"hub_token": "[redacted]", "lr": 1})"},
      {"train.py --hub_token abc --lr 1", "train.py --hub_token [redacted] --lr 1"},
      {"Authorization: Bearer abc", "Authorization: Bearer [redacted]"},
      {"bad hf_" + std::string(17, 'a') + std::string(17, 'B') + "!", "bad [redacted]!"}};
  for (const auto& [text, expected] : cases) EXPECT_EQ(redact_text(text), expected);
  for (const char* text : {"https://example.com:8080/a@b", "hf_resource_scanner_output_filename",
                           "max_tokens=5", "the token was refused", "--token", "token="}) {
    EXPECT_EQ(redact_text(text), text);
  }
}

TEST(Secrets, AreTakenOutOfArguments) {
  EXPECT_EQ(redact_arguments({"--hub_token", "a", "--api-key=b c", "logger.password=d,e",
                              "--use_auth_token", "--max_tokens", "5"}),
            (Words{"--hub_token", "[redacted]", "--api-key=[redacted]",
                   "logger.password=[redacted]", "--use_auth_token", "--max_tokens", "5"}));
}

TEST(Secrets, AreTakenOutOfAConfigAtAnyDepth) {
  EXPECT_EQ(
      redact_config(
          R"({"a":[{"hub_token":"x","eos_token":"end","my_token":"<|x|>","max_tokens":5}],)"
          R"("credentials":{"user":"y","pin":1234},"token":null,"argv":["--token","z"]})"),
      R"({"a":[{"hub_token":"[redacted]","eos_token":"end","my_token":"<|x|>","max_tokens":5}],)"
      R"("credentials":{"user":"[redacted]","pin":"[redacted]"},"token":null,)"
      R"("argv":["--token","[redacted]"]})");
  EXPECT_THROW(redact_config("[1]"), Error);
  EXPECT_THROW(redact_config(R"({"a":)" + std::string(1'000'000, '[')), Error);
}

}  // namespace
}  // namespace stepscope::test
