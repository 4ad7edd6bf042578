"""The six reference servers, and a use of everything that each offers."""

import shutil
import subprocess
from dataclasses import dataclass, field

from tests.support.needs import program


@dataclass
class Server:
    command: list[str]
    calls: list[tuple[str, dict]]
    env: dict[str, str] = field(default_factory=dict)
    prompts: dict[str, dict] = field(default_factory=dict)
    completions: list[tuple] = field(default_factory=list)  # The reference, the argument, and the other arguments.
    reads: list[str] = field(default_factory=list)  # Beside the listed resources, and those that results link to.


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def everything(node, folder):
    text = "demo://resource/dynamic/text/"
    department = {"type": "ref/prompt", "name": "completable-prompt"}
    return Server(
        node.command("mcp-server-everything"),
        [
            ("echo", {"message": "Soupe à l'oignon 🍲"}),
            ("get-annotated-message", {"messageType": "error", "includeImage": True}),
            ("get-env", {}),
            ("get-resource-links", {"count": 2}),
            ("get-resource-reference", {"resourceType": "Blob", "resourceId": 3}),
            ("get-structured-content", {"location": "Chicago"}),
            ("get-sum", {"a": 1.5, "b": 2}),
            ("get-tiny-image", {}),
            ("gzip-file-as-resource", {"name": "note.gz", "data": "data:text/plain,note"}),
            *[("toggle-simulated-logging", {})] * 2,
            *[("toggle-subscriber-updates", {})] * 2,
            ("trigger-long-running-operation", {"duration": 0.02, "steps": 2}),
            ("get-roots-list", {}),
            ("trigger-elicitation-request", {}),
            ("trigger-url-elicitation", {"url": "https://example.com/sign-in", "elicitationId": "first"}),
            ("trigger-sampling-request", {"prompt": "Name a soup."}),
        ],
        prompts={
            "simple-prompt": {},
            "args-prompt": {"city": "Lyon"},
            "completable-prompt": {"department": "Sales", "name": "Eve"},
            "resource-prompt": {"resourceType": "Text", "resourceId": "4"},
        },
        completions=[
            (department, {"name": "department", "value": "S"}, None),
            (department, {"name": "name", "value": ""}, {"department": "Sales"}),
            ({"type": "ref/resource", "uri": text + "{resourceId}"}, {"name": "resourceId", "value": "5"}, None),
        ],
        reads=[text + "6", "demo://resource/dynamic/blob/7"],
    )


def filesystem(node, folder):
    note, moved = str(folder / "note.txt"), str(folder / "old" / "note.txt")
    (folder / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    return Server(
        [*node.command("mcp-server-filesystem"), str(folder)],
        [
            ("write_file", {"path": note, "content": "one\ntwo\n"}),
            ("edit_file", {"path": note, "edits": [{"oldText": "two", "newText": "três"}]}),
            ("read_file", {"path": note}),
            ("read_text_file", {"path": note, "head": 1}),
            ("read_media_file", {"path": str(folder / "dot.png")}),
            ("create_directory", {"path": str(folder / "old")}),
            ("move_file", {"source": note, "destination": moved}),
            ("read_multiple_files", {"paths": [note, moved]}),
            ("list_directory", {"path": str(folder)}),
            ("list_directory_with_sizes", {"path": str(folder), "sortBy": "size"}),
            ("directory_tree", {"path": str(folder)}),
            ("search_files", {"path": str(folder), "pattern": "**/*.txt"}),
            ("get_file_info", {"path": moved}),
            ("list_allowed_directories", {}),
            ("read_text_file", {"path": note}),
        ],
    )


def memory(node, folder):
    people = [{"name": name, "entityType": "person", "observations": ["cooks"]} for name in ("Ana", "Bo", "Cy")]
    relations = [{"from": "Ana", "to": name, "relationType": "knows"} for name in ("Bo", "Cy")]
    return Server(
        node.command("mcp-server-memory"),
        [
            ("create_entities", {"entities": people}),
            ("create_relations", {"relations": relations}),
            ("add_observations", {"observations": [{"entityName": "Bo", "contents": ["sails"]}]}),
            ("search_nodes", {"query": "sails"}),
            ("open_nodes", {"names": ["Ana", "Bo"]}),
            ("delete_observations", {"deletions": [{"entityName": "Bo", "observations": ["cooks"]}]}),
            ("delete_relations", {"relations": relations[:1]}),
            ("delete_entities", {"entityNames": ["Cy"]}),
            ("read_graph", {}),
        ],
        env={"MEMORY_FILE_PATH": str(folder / "memory.jsonl")},
    )


def thinking(node, folder):
    thoughts = [
        {"thought": f"Step {n}", "thoughtNumber": n, "totalThoughts": 2, "nextThoughtNeeded": n < 2} for n in (1, 2)
    ]
    return Server(node.command("mcp-server-sequential-thinking"), [("sequentialthinking", each) for each in thoughts])


def git(node, folder):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-b", "main"], [*author, "commit", "--allow-empty", "-m", "Begin"]):
        subprocess.run([program("git"), "-C", folder, *command], check=True, capture_output=True)
    (folder / "note.txt").write_text("one\n")
    calls = [
        ("git_status", {}),
        ("git_add", {"files": ["note.txt"]}),
        ("git_diff_staged", {}),
        ("git_reset", {}),
        ("git_diff_unstaged", {}),
        ("git_create_branch", {"branch_name": "work"}),
        ("git_checkout", {"branch_name": "work"}),
        ("git_add", {"files": ["."]}),
        ("git_commit", {"message": "Add a note"}),
        ("git_diff", {"target": "main"}),
        ("git_log", {"max_count": 2}),
        ("git_show", {"revision": "HEAD"}),
        ("git_branch", {"branch_type": "local"}),
    ]
    return Server([program("mcp-server-git")], [(name, {"repo_path": str(folder), **more}) for name, more in calls])


def time(node, folder):
    return Server(
        [program("mcp-server-time"), "--local-timezone", "UTC"],
        [
            ("get_current_time", {"timezone": "UTC"}),
            ("convert_time", {"source_timezone": "UTC", "time": "09:00", "target_timezone": "Asia/Tokyo"}),
        ],
    )


SERVERS = [everything, filesystem, memory, thinking, git, time]
