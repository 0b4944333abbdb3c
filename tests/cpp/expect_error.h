#pragma once

#include <gtest/gtest.h>

#include <string>

// Succeeds if `action` throws an Error whose message contains `text`.
template <class Error, class Action>
testing::AssertionResult fails_with(const std::string& text, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}
