// Generates greedily with the exported model, and prints token ids.
//
//   PROGRAM [--max-tokens N] ID...   continues a prompt
//   PROGRAM                          checks a short run against the emulator's logits and tokens
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <numeric>
#include <sstream>

#include "model.h"
#include "ranks.h"

namespace {

using Ids = std::vector<int32_t>;

enum Function { kPrefill, kDecode };
// These follow the weights and the caches among a function's arrays.
enum StepArray { kTokenIds, kStarts, kLengths, kPositions, kSlots, kPageTable, kLogits, kNextIds };

// One rank's part of the model, with one sequence, which is the first row of each step.
class Model {
 public:
  explicit Model(Rank& rank) : rank_(rank) {
    const AscendFunction* functions = ascend_library()->functions;
    const std::string path = "weights/rank" + std::to_string(rank.number) + ".bin";
    std::vector<void*> shared;
    uint64_t start = 0;
    for (int i = 0; i < kWeights + kCaches; ++i) {
      const uint64_t bytes = functions[kPrefill].arrays[i].bytes;
      shared.push_back(rank.allocate(bytes));
      if (i < kWeights) rank.upload(shared[i], read_file(path, start, bytes).data(), bytes);
      start += bytes;
    }
    for (Function function : {kPrefill, kDecode}) {
      arrays_[function] = shared;
      for (int array = kTokenIds; array <= kNextIds; ++array) {
        arrays_[function].push_back(rank.allocate(bytes_of(function, array)));
      }
      for (StepArray array : {kStarts, kSlots, kPageTable}) {  // each row has its own
        Ids counting(bytes_of(function, array) / sizeof(int32_t));
        std::iota(counting.begin(), counting.end(), 0);
        put(function, array, counting);
      }
    }
  }

  // Reads a prompt, a chunk at a time, and returns the likeliest next token.
  int32_t prefill(const Ids& prompt) {
    const size_t chunk = bytes_of(kPrefill, kTokenIds) / sizeof(int32_t);
    for (size_t start = 0; start < prompt.size(); start += chunk) {
      const size_t end = std::min(start + chunk, prompt.size());
      step(kPrefill, Ids(prompt.begin() + start, prompt.begin() + end));
    }
    return next_token();
  }

  int32_t decode(int32_t token) {
    step(kDecode, {token});
    return next_token();
  }

  // Returns the logits that chose the last token.
  std::vector<double> logits() {
    return values_of(rank_.download(place_of(last_, kLogits), kVocabulary * sizeof(float)), "f32");
  }

 private:
  void step(Function function, const Ids& tokens) {
    put(function, kTokenIds, tokens);
    put(function, kLengths, {int32_t(tokens.size())});
    put(function, kPositions, {position_});
    rank_.call(function, arrays_[function]);
    position_ += tokens.size();
    last_ = function;
  }

  int32_t next_token() {
    return elements_of<int32_t>(rank_.download(place_of(last_, kNextIds), sizeof(int32_t)))[0];
  }

  // Sets the start of an array. What follows is padding.
  void put(Function function, StepArray array, const Ids& values) {
    rank_.upload(place_of(function, array), values.data(), values.size() * sizeof(int32_t));
  }

  void* place_of(Function function, StepArray array) {
    return arrays_[function][kWeights + kCaches + array];
  }

  static uint64_t bytes_of(Function function, int array) {
    return ascend_library()->functions[function].arrays[kWeights + kCaches + array].bytes;
  }

  Rank& rank_;
  std::vector<void*> arrays_[2];
  int32_t position_ = 0;
  Function last_ = kPrefill;
};

// The reply as rank 0 chooses it. Replicas may round differently, but all must stop together.
class Reply {
 public:
  int32_t agree(const Rank& rank, size_t index, int32_t own_choice) {
    std::unique_lock lock(mutex_);
    if (rank.number == 0) {
      tokens_.push_back(own_choice);
      has_grown_.notify_all();
    }
    has_grown_.wait(lock, [&] { return index < tokens_.size(); });  // rank 0's waits have limits
    return tokens_[index];
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_grown_;
  Ids tokens_;
};

void generate(const Ids& prompt, size_t max_tokens) {
  if (prompt.size() >= kMaxModelLength) {
    fail("the prompt leaves no room for a reply. Export with a larger --max-model-len.");
  }
  max_tokens = std::min(max_tokens, kMaxModelLength - prompt.size());
  Reply reply;
  on_each_rank([&](Rank& rank) {
    Model model(rank);
    int32_t token = 0;
    for (size_t index = 0; index < max_tokens; ++index) {
      token = reply.agree(rank, index, index ? model.decode(token) : model.prefill(prompt));
      if (std::count(kStopIds.begin(), kStopIds.end(), token)) break;
      if (rank.number == 0) {
        std::printf(index ? " %d" : "%d", token);
        std::fflush(stdout);
      }
    }
  });
  std::puts("");
}

// Compares one token and its logits with the emulator's. Only a near tie may fall the other way.
bool is_as_emulated(const Rank& rank, size_t index, int32_t token, std::vector<double> logits) {
  const uint64_t bytes = kVocabulary * sizeof(float);
  const auto wanted = values_of(read_file("vectors/logits.bin", index * bytes, bytes), "f32");
  const double error = float_error(logits, wanted);
  const int32_t expected = kCheckTokens[index];
  const bool is_likeliest =
      token == std::max_element(logits.begin(), logits.end()) - logits.begin();
  const bool passed = error <= kTolerance && is_likeliest;
  if (rank.number == 0 || !passed) {
    std::printf("Rank %u chose %d, and the emulator %d. Logits: error %.2e, limit %.0e\n",
                rank.number, token, expected, error, kTolerance);
    std::fflush(stdout);
  }
  return passed;
}

bool passes_check() {
  if (kCheckTokens.empty()) fail("this export holds no check. Give token ids to continue.");
  std::atomic<int> failures = 0;
  on_each_rank([&](Rank& rank) {
    Model model(rank);
    for (size_t index = 0; index < kCheckTokens.size(); ++index) {
      const int32_t token =
          index ? model.decode(kCheckTokens[index - 1]) : model.prefill(kCheckPrompt);
      failures += !is_as_emulated(rank, index, token, model.logits());
    }
  });
  std::puts(failures ? "FAIL" : "PASS");
  return failures == 0;
}

int32_t number_in(const std::string& word, int32_t least, int32_t most, const std::string& what) {
  int32_t number = 0;
  const char* end = word.data() + word.size();
  const auto [rest, error] = std::from_chars(word.data(), end, number);
  if (error != std::errc() || rest != end || number < least || number > most) {
    fail(what + " must be from " + std::to_string(least) + " to " + std::to_string(most) +
         ", not '" + word + "'. The arguments are [--max-tokens N] ID...");
  }
  return number;
}

}  // namespace

int main(int count, char** arguments) {
  if (count == 1) return passes_check() ? 0 : 1;
  std::string line;
  for (int i = 1; i < count; ++i) line += std::string(arguments[i]) + " ";
  std::replace(line.begin(), line.end(), ',', ' ');

  std::istringstream words(line);
  Ids prompt;
  int32_t max_tokens = 256;
  for (std::string word; words >> word;) {
    if (word == "--max-tokens") {
      max_tokens = number_in(words >> word ? word : "", 1, INT32_MAX, "--max-tokens");
    } else {
      prompt.push_back(number_in(word, 0, kVocabulary - 1, "a token id"));
    }
  }
  if (prompt.empty()) fail("there is no prompt. Give its token ids.");
  generate(prompt, max_tokens);
}
