//! What a request may contain. Whatever would make the provider fetch, run or keep something is left out, since
//! that is a way out of the container. So is whatever changes the model or its price.

use super::shape::{
    Object,
    Shape::{self, Inline, Keep, Off, One, Word},
    Slot::{IncludeUsage, MaxOutput, Model, Store, Stream},
};

const fn object(checked: &'static [(&'static str, Shape)], free: &'static str) -> Object {
    Object { checked, free, needs: "" }
}

const SERVICE_TIER: Shape = Word("auto default flex standard_only");

pub static MESSAGES: Object = object(
    &[
        ("model", Keep(Model)),
        ("stream", Keep(Stream)),
        ("max_tokens", Keep(MaxOutput)),
        ("system", Shape::Object(&BLOCK)),
        ("messages", Shape::Object(&MESSAGE)),
        ("tools", Shape::Object(&MESSAGES_TOOL)),
        ("context_management", Shape::Object(&CONTEXT)),
        ("mcp_servers", Off),
        ("container", Off),
        ("service_tier", SERVICE_TIER),
        ("speed", Word("standard")),
    ],
    "cache_control metadata output_config output_format stop_sequences temperature thinking tool_choice
     top_k top_p",
);
static MESSAGE: Object = object(&[("content", Shape::Object(&BLOCK))], "role output_config");
const BLOCK_TYPE: Shape = Word(
    "text image document search_result thinking redacted_thinking tool_use tool_result tool_reference
     tool_addition tool_removal",
);
static BLOCK: Object = object(
    &[
        ("type", BLOCK_TYPE),
        ("source", Shape::Object(&SOURCE)),
        ("tool", Shape::Object(&TOOL_REFERENCE)),
        ("content", Shape::Object(&BLOCK)),
    ],
    "*",
);
static TOOL_REFERENCE: Object = object(&[("type", Word("tool_reference"))], "name");
static SOURCE: Object =
    object(&[("type", Word("base64 text content")), ("content", Shape::Object(&BLOCK))], "media_type data");
static MESSAGES_TOOL: Object = object(&[("type", Word("custom bash_2* text_editor_2* memory_2*"))], "*");
static CONTEXT: Object = object(&[("edits", Shape::Object(&CONTEXT_EDIT))], "");
static CONTEXT_EDIT: Object = object(&[("type", Word("clear_*"))], "*");

pub static RESPONSES: Object = object(
    &[
        ("model", Keep(Model)),
        ("stream", Keep(Stream)),
        ("store", Keep(Store)),
        ("max_output_tokens", Keep(MaxOutput)),
        ("instructions", Shape::Object(&ITEM)),
        ("input", Shape::Object(&ITEM)),
        ("tools", Shape::Object(&OPENAI_TOOL)),
        ("tool_choice", Shape::Object(&OPENAI_TOOL)),
        ("background", Off),
        ("conversation", Off),
        ("previous_response_id", Off),
        ("service_tier", SERVICE_TIER),
    ],
    "client_metadata include metadata parallel_tool_calls prompt_cache_key prompt_cache_retention reasoning
     safety_identifier stream_options temperature text top_logprobs top_p truncation user",
);
const ITEM_TYPE: Shape = Word(
    "message reasoning compaction* additional_tools function_call* custom_tool_call* local_shell_call*
     apply_patch_call* tool_search_call tool_search_output",
);
static ITEM: Object = Object {
    checked: &[
        ("type", ITEM_TYPE),
        ("role", Word("system developer user assistant")),
        ("content", Shape::Object(&PART)),
        ("output", Shape::Object(&PART)),
        ("tools", Shape::Object(&OPENAI_TOOL)),
    ],
    free: "*",
    needs: "type role",
};
const PART_TYPE: Shape =
    Word("text refusal thinking reasoning_text input_text output_text image_url input_image file input_file");
static PART: Object = object(
    &[("type", PART_TYPE), ("image_url", Inline), ("file_data", Inline), ("file", Shape::Object(&PART))],
    "annotations cache_control detail filename logprobs refusal signature text thinking",
);
static OPENAI_TOOL: Object = object(
    &[
        ("type", Word("function custom namespace local_shell apply_patch tool_search allowed_tools")),
        ("tools", Shape::Object(&OPENAI_TOOL)),
    ],
    "*",
);

pub static CHAT: Object = object(
    &[
        ("model", Keep(Model)),
        ("stream", Keep(Stream)),
        ("stream_options", Shape::Object(&STREAM_OPTIONS)),
        ("store", Keep(Store)),
        ("max_tokens", Keep(MaxOutput)),
        ("max_completion_tokens", Keep(MaxOutput)),
        ("n", One),
        ("messages", Shape::Object(&CHAT_MESSAGE)),
        ("tools", Shape::Object(&OPENAI_TOOL)),
        ("tool_choice", Shape::Object(&OPENAI_TOOL)),
        ("service_tier", SERVICE_TIER),
    ],
    "frequency_penalty function_call functions logit_bias logprobs metadata min_p parallel_tool_calls
     prediction presence_penalty prompt_cache_key prompt_cache_retention reasoning_effort repetition_penalty
     response_format safety_identifier seed stop temperature top_k top_logprobs top_p user verbosity",
);
static STREAM_OPTIONS: Object = object(&[("include_usage", Keep(IncludeUsage))], "include_obfuscation");
static CHAT_MESSAGE: Object = object(&[("content", Shape::Object(&PART)), ("audio", Off)], "*");
